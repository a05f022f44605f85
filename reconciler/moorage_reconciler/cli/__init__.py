"""The `moorage` command: an HTTP client, but for the commands that open the database."""
