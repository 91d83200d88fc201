"""Bundle to phone."""
