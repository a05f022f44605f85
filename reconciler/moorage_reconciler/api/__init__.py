"""HTTP: the Placement API and our own under `/v1`."""
