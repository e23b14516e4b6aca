"""From a plan to files that are complete or absent."""
