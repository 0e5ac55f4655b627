"""What travels: each codec packs tensors for a collective, and unpacks the result.

`base` has the interface that training, the blocking calls, the scheduler and the DDP hook share.
"""
