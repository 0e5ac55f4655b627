"""What travels: each codec packs tensors for a collective, and reads the result back."""
