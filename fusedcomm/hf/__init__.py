"""What transformers and PEFT know about their own models, asked of them rather than repeated.

Neither is a dependency. A function here imports one only once it has met a module of that library.
"""
