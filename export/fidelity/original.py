"""The original model's logits, from transformers' own implementation, computed in float32."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from mobilize.errors import BadInputError
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.tensors import read_tensors
from mobilize.export.weights.calibration.model import best_device

_NARROW = {frozenset({"BF16"}): torch.bfloat16, frozenset({"F16"}): torch.float16}


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


class OriginalModel:
    """Keeps 16-bit weights as they are, and widens each while it is used. That halves the memory and loses nothing."""

    def __init__(self, folder: Path) -> None:
        stored = frozenset(tensor.dtype for tensor in read_tensors(folder).values() if tensor.is_float)
        logging.disable_progress_bar()
        options = {"dtype": _NARROW.get(stored, torch.float32), "local_files_only": True, "trust_remote_code": False}
        try:
            model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        except (ValueError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[0]
            raise BadInputError(f"transformers can't load {folder}: {reason} Check --reference.") from error
        if report["missing_keys"]:  # transformers fills these with random numbers
            raise BadInputError(f"{folder} has no {min(report['missing_keys'])}. Give a whole checkpoint.")
        self._device = best_device()
        self._model = model.to(self._device).eval()
        for module in list(model.modules()):
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)

    def logits(self, tokens: Sequence[int], last: int) -> Floats:
        """The logits at the `last` final positions, as [last, vocabulary]."""
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self._device)
            return np.asarray(self._model(ids, use_cache=False, logits_to_keep=last).logits[0, -last:].cpu())
