"""The decoder as a LiteRT graph."""
