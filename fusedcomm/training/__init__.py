"""fc.parallelize: its API, its checks, and `TrainingState`, the one object that others talk to."""
