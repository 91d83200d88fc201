"""Measuring a suite of models on many devices, and checking the results against budgets."""
