"""Training data as people keep it: `files` gives records, `records` makes documents, and `reading` takes enough."""
