"""Tools, and reading the calls that a model writes in its reply."""
