"""The failures that mobilize reports, one class for each exit code.

A message says what happened, to which file or device, and what to do next.
"""

from typing import ClassVar


class MobilizeError(Exception):
    """A failure whose message is written for the user."""

    exit_code: ClassVar[int]


class CheckFailedError(MobilizeError):
    """The work ran, and its result missed a check or a budget."""

    exit_code = 1


class BadInputError(MobilizeError):
    """An argument, a file or a model can't be used as given."""

    exit_code = 2


class PlatformError(MobilizeError):
    """This computer or a device got in the way."""

    exit_code = 3
