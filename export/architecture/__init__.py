"""What a model computes: its shape, the families that read a config into one, and the decoder."""
