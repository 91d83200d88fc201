"""Holding a reply to a JSON Schema or a regular expression."""
