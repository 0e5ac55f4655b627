"""fusedcomm plan: predicts a step, and says which call to make."""
