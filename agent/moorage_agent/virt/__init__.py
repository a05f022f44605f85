"""Guests and capabilities, from libvirt. Only `connection` loads the optional binding."""
