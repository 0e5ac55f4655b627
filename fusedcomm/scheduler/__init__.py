"""Orders collectives so that all ranks launch the same ones, and sees that none waits forever."""
