"""The int8 codec: blocks of one byte for each element, with one scale for each block."""
