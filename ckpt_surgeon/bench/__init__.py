"""The benchmark of a running server."""
