"""Facts and configuration in, the wanted provider tree out. Nothing here reads the machine."""
