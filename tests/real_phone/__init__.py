"""`python dev.py phone`: the whole path on an attached phone or emulator, with one report of what happened."""
