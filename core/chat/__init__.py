"""A chat with a loaded model, the same on this computer and on a device."""
