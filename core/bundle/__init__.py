"""A bundle as a file: finding it, reading it and its manifest, and checking it for damage."""
