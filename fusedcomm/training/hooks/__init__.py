"""Observes the program: calls of modules, autograd's progress, and compiled regions."""
