"""Clients for an existing cloud: its Keystone, Nova and Placement."""
