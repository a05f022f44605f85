"""One module for each command that `cli.main` lists."""
