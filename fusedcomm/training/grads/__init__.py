"""Decides what `.grad` shows while a gradient is in flight, sharded or local, and gives norms."""
