"""Wiring: builds a reconciler from its parts and serves it."""
