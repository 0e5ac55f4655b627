"""The blocking collectives over lists of tensors: fc.all_reduce and its kin."""
