"""The cost model: what a plan takes in time and memory."""
