"""Runs one collective on gloo or NCCL, and manages their process groups."""
