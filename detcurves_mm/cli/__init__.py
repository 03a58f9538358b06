"""The `detcurves` command line: argument parsing and printing."""
