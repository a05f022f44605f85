"""The hypervisor agent. Private: its interface is the `moorage-agent` command."""
