"""Finding guests, hosts, groups and devices by a part of what they are known by."""
