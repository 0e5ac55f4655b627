"""State dicts and checkpoints of a parallelized model, in every placement."""
