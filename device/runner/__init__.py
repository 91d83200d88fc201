"""The program that runs a model on a device: its C source, and how it is built."""
