"""The values that everything else works on: tensors, modules, checkpoints and findings."""
