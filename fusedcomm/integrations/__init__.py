"""fusedcomm inside Accelerate, the Trainer of transformers, and Lightning. One module for each."""
