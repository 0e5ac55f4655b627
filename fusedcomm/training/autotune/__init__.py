"""Measures the first steps and the link, and chooses a plan."""
