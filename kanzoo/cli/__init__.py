"""The `kanzoo` command: one module for each subcommand, and the parsers that they share."""
