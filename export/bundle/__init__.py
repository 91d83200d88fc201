"""Packing a bundle, checking it and giving it its name."""
