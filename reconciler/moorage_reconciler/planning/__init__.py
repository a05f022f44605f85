"""Planners: from a fleet, evidence and a time to a plan. No I/O and no clock."""
