"""Quantization that is fitted to what the model computes. torch is imported only when there is work to do."""

from importlib.util import find_spec

from mobilize.errors import PlatformError


def require_torch(purpose: str, otherwise: str = "") -> None:
    if find_spec("torch") is None:
        raise PlatformError(f'{purpose} needs torch: run `pip install ".[torch]"` in mobilize\'s clone{otherwise}.')
