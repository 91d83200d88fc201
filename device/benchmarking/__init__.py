"""Measuring models on one device."""
