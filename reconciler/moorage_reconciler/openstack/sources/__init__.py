"""Glance, Neutron and Cinder as the sources of a launch."""
