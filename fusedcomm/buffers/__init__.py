"""Layouts, fused buffers and partitions, moved by the Triton kernel or by ATen."""
