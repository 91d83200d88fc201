"""Tensor names as transformers' model classes have them, whatever wrote the checkpoint."""

import re

from mobilize.errors import BadInputError
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor
from mobilize.progress import Progress

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"  # as `place` gives them

# torch.compile, FSDP and activation checkpointing put wrappers anywhere in a name. DDP, Lightning and peft prefix it.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"(module\.|_forward_module\.|base_model\.model\.)*")
_CONTAINERS = ("model", "language_model", "vision_model")


def unwrapped(name: str) -> str:
    name = _WRAPPERS.sub("", name)
    return _PREFIXES.sub("", name, count=1)


def place(name: str) -> str:
    """Drop containers such as `model.` from a name, since checkpoints and classes nest them in different orders."""
    return ".".join(part for part in name.split(".") if part not in _CONTAINERS)


def standard_names(tensors: Tensors, tied: bool, source: str, progress: Progress) -> dict[str, WeightTensor]:
    renamed = {unwrapped(name): tensor for name, tensor in tensors.items()}
    if f"model.model.{EMBEDDING}" in renamed:  # a training module that held the model as `model`
        renamed = {name.removeprefix("model."): tensor for name, tensor in renamed.items()}
    if len(renamed) < len(tensors):
        raise BadInputError(f"{source} has tensors both with and without a training wrapper's prefix. Save it again.")
    if changed := [(old, new) for old, new in zip(tensors, renamed, strict=True) if old != new]:
        old, new = changed[0]
        progress.note(f"A training wrapper renamed the tensors of {source}. {old} is read as {new}, and so on.")
    if adapted := min((name for name in renamed if ".lora_" in name), default=None):
        raise BadInputError(
            f"{source} holds an adapter that was never merged, such as {adapted}. Call save_pretrained on the PEFT "
            "model, and export the adapter that it writes."
        )
    if EMBEDDING in renamed:  # saved from the class with no head
        renamed = {name if name == HEAD else f"model.{name}": tensor for name, tensor in renamed.items()}
    if tied and HEAD in renamed and not any("embed" in name or "wte" in name for name in renamed):
        renamed[f"model.{EMBEDDING}"] = renamed[HEAD]  # safetensors keeps either of two tied names
    return renamed
