"""The simulated hosts of `moorage up --demo`."""
