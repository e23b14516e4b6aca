"""Functions from checkpoint to checkpoint. They write nothing."""
