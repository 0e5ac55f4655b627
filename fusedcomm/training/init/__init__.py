"""Fills a model that was built on the meta device, from a function or from files."""
