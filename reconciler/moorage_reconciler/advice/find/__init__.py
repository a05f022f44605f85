"""Finding guests, hosts, groups, devices and places by a part of what they are known by."""
