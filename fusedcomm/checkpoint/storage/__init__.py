"""The files of a checkpoint, in each released version of the format."""
