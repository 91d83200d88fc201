"""Take a language model from a Hugging Face checkpoint to an Android phone, and prove that it works there."""

from mobilize.errors import BadInputError, CheckFailedError, MobilizeError, PlatformError

__all__ = ["BadInputError", "CheckFailedError", "MobilizeError", "PlatformError"]
