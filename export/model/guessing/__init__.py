"""Guessing the next tokens inside `decode`, so that one reading of the weights yields several."""
