"""How close a bundle is to the model that it came from. Only `original` imports torch."""
