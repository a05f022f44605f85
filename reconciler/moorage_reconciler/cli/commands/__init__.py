"""One module for each command that `cli.overview` lists."""
