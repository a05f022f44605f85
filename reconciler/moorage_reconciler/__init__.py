"""The reconciler. Private: its interfaces are the `moorage` command and the HTTP API."""
