"""Collecting what a function tells the user."""

from mobilize.progress import Progress


class Notes(Progress, list):
    """A `progress` that is also the list of its notes."""

    def note(self, message):
        self.append(message)
