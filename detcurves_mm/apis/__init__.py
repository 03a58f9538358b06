"""The high-level functions that implement the public API and the subcommands."""
