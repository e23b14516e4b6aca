"""Summaries and comparisons. They return data and print nothing."""
