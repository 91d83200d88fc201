"""What mobilize keeps on this computer between runs, such as the runtime's weight caches."""
