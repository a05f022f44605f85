"""Our own API, in camelCase JSON."""
