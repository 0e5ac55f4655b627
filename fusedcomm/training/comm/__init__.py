"""One bucket's operation: pack it by its codec, launch the collective, and unpack it."""
