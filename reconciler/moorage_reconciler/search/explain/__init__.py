"""The search's own rules, asked for their reasons."""
