"""A parameter's state and memory: its shard, its unsharded weights, and the gate on reads."""
