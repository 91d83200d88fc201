"""The devices that a model can run on, a phone or this computer: finding one, and putting files on it."""
