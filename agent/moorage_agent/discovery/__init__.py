"""Facts about the machine, one source a file. `tree` turns them into providers and traits."""
