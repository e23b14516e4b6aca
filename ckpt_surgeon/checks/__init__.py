"""Rules that look for faults and return findings."""
