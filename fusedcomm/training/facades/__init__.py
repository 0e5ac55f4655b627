"""DTensors and 4-bit weights, which the program keeps while plain twins train in their place."""
