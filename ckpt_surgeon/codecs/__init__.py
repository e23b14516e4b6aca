"""The weight formats. One class a format detects, decodes, encodes and repacks it."""
