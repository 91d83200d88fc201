"""Code that exists only because of a fault or a gap in LiteRT-LM. Try each again with a new version of it."""
