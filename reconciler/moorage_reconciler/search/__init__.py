"""Finding where a request fits. No I/O and no clock."""
