"""The command line: options and rendering."""
