"""One module for each command that `cli.program` lists."""
