"""The records of a fleet, and reading them. No I/O and no clock."""
