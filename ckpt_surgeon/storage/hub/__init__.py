"""Reading repositories on the Hub by byte range."""
