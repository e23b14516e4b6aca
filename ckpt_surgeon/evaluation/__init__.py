"""`eval`: `compare` runs each model through `prediction`, and turns that into `scores` against a `reference`."""
