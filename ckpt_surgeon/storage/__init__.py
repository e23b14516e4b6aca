"""Files: reading checkpoints from a disk or the Hub, and writing them."""
