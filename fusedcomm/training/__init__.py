"""fc.parallelize: replicated and sharded training, as plans that the scheduler replays."""
