"""Guests and capabilities, from libvirt. `connection` and `control` load the binding."""
