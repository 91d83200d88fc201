"""The program that runs a model on a device: its C source, its build, and the protocol that drives it."""
