"""Threads, deadlines and ordered transfers: what both training and the scheduler run on."""
