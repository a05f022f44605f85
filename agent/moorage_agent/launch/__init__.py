"""Building guests. Only an agent that has opted in imports this."""
