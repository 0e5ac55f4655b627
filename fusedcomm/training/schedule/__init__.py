"""Decides when each operation launches, and checks that the ranks stay in step."""
