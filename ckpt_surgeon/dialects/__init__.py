"""The kinds of quantization config. One class a dialect reads and amends it."""
