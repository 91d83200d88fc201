"""A PEFT LoRA adapter, and the checkpoint that results from merging it into its base."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.errors import BadInputError
from mobilize.export.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE_IT, AdapterConfig
from mobilize.export.checkpoint.edits import Edit, LowRank, TrainedRows
from mobilize.export.checkpoint.names import EMBEDDING, HEAD, place, unwrapped
from mobilize.export.checkpoint.tensors import Tensors, WeightTensor, read_file

# Splits a name into its module and peft's part. Scripts that save the state themselves also leave `.default` in.
_NAME = re.compile(
    r"(?P<module>.+?)\.(?P<part>"
    r"lora_[AB]\.(weight|bias)|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?|token_adapter\.trainable_tokens_delta"
    r"|((token_adapter\.)?base_layer\.|original_module\.|modules_to_save\.)?(weight|bias))"
)
# Parts of a checkpoint that the class which was trained may lack, or hold under other names.
_OPTIONAL = re.compile(r"vision|visual|audio|multi_modal|mtp\.|experts\.")
_WRONG_BASE = "Give the model that it was trained on as --base."


@dataclass(frozen=True)
class Adapter:
    name: str  # the hub id, or the folder's name
    folder: Path
    revision: str | None
    config: AdapterConfig
    edits: Mapping[str, Edit]  # by the `place` of the tensor that each changes

    def hashes(self) -> dict[str, str]:
        """Hash the weights, and the config too, because it sets the scale."""
        return {name: sha256_file(self.folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}

    def unties(self) -> bool:
        """Whether merging makes a head that was tied to the embedding differ from it."""
        edits = self._edits(tied=True)
        return not edits.get(EMBEDDING, Edit()).equals(edits.get(HEAD, Edit()))

    def vocabulary(self, original: int) -> int:
        """The rows of the embedding, after any were added for new tokens."""
        tables = [self.edits[name] for name in (EMBEDDING, HEAD) if name in self.edits]
        saved = [tensor.shape[0] for edit in tables if (tensor := edit.own or edit.base)]
        return max([*(saved or [original]), *(max(edit.tokens.ids) + 1 for edit in tables if edit.tokens)])

    def merge(self, tensors: Tensors, tied: bool, base: str) -> dict[str, WeightTensor]:
        """The base's tensors, under their own names, with the adapter applied. Nothing is read until it is needed."""
        merged = dict(tensors)
        edits = self._edits(tied)
        names = {place(name): name for name in tensors}
        if tied and HEAD not in names and EMBEDDING in names:
            if self.unties():
                names[HEAD] = "language_model." * names[EMBEDDING].startswith("language_model.") + HEAD
                merged[names[HEAD]] = tensors[names[EMBEDDING]]
            else:
                edits.pop(HEAD, None)
        for where, edit in edits.items():
            if where not in names:
                fix = MERGE_IT if edit.addend else _WRONG_BASE
                raise BadInputError(f"{self.name} changes {where}, and {base} has no such tensor. {fix}")
            self._require_fit(where, edit, merged[names[where]], base)
            merged[names[where]] = edit.applied_to(merged[names[where]])
        if len({merged[names[table]].shape for table in (EMBEDDING, HEAD) if table in names}) > 1:
            raise self._lacks_rows()
        return merged

    def _edits(self, tied: bool) -> dict[str, Edit]:
        """The edits, with a tied model's saved table and trained tokens applied to both tables, as peft does."""
        edits = dict(self.edits)
        if tied and (EMBEDDING in edits or HEAD in edits):
            embedding, head = edits.get(EMBEDDING, Edit()), edits.get(HEAD, Edit())
            shared = embedding.base or head.base
            tokens = head.tokens
            if embedding.tokens and not head.own and (tokens is None or tokens.ids == embedding.tokens.ids):
                tokens = embedding.tokens
            edits |= {EMBEDDING: replace(embedding, base=shared), HEAD: replace(head, base=shared, tokens=tokens)}
        return edits

    def _require_fit(self, where: str, edit: Edit, original: WeightTensor, base: str) -> None:
        if not original.is_float:
            raise BadInputError(
                f"{where} of {base} is stored as {original.dtype}, so it is a quantized copy. Give the full-precision "
                "model as --base."
            )
        shape = (edit.own or edit.base or original).shape
        free = int(where in (EMBEDDING, HEAD))  # the leading axes that may differ, since a vocabulary can grow
        sizes = [(shape, free), *([(edit.tokens.values.shape, 1)] if edit.tokens else [])]
        sizes += [(edit.low_rank.shape, free)] if edit.low_rank else []
        sizes += [(edit.addend[0].shape, 0)] if edit.addend else []
        for size, start in sizes:
            if size[start:] != original.shape[start:]:
                raise BadInputError(
                    f"{self.name} was trained on a model whose {where} is {list(size)}, and in {base} it is "
                    f"{list(original.shape)}. {_WRONG_BASE}"
                )
        added = {index for index in edit.tokens.ids if index >= shape[0]} if edit.tokens else set()
        if (added and max(added) >= shape[0] + len(added)) or (edit.low_rank and edit.low_rank.shape != shape):
            raise self._lacks_rows()

    def _lacks_rows(self) -> BadInputError:
        return BadInputError(
            f"{self.name} was trained with a resized vocabulary, and doesn't hold all the new rows of the embedding "
            "and the head. Save it with save_embedding_layers=True, or give a base of that size as --base."
        )

    def require_whole(self, tensors: Iterable[str], base: str) -> None:
        """Refuse an adapter that lacks weights for some of these tensors of the base, though its config names them."""
        untouched = (name for name in tensors if place(name) not in self.edits and not _OPTIONAL.search(name))
        modules = (name.removesuffix(".weight") for name in untouched if name.endswith(".weight"))
        needed = (m for m in modules if (self.config.targets(m) and ".layers." in m) or self.config.has_own_copy(m))
        if missing := list(needed):
            raise BadInputError(
                f"{self.name} has no weights for {len(missing)} of its target modules in {base}, such as {missing[0]}. "
                f"{_WRONG_BASE} If that is the one, save the adapter again whole, or remove the modules that weren't "
                f"trained from {ADAPTER_CONFIG}."
            )

    def require_trained(self) -> None:
        updates = [edit.low_rank for edit in self.edits.values()]
        if all(u and not u.magnitude and not (u.a if u.is_embedding else u.b).read().any() for u in updates):
            raise BadInputError(
                f"The updates in {self.name} are all zero, as before training, so the bundle would be its base. Save "
                "the adapter again after training, or export the base."
            )


def read_adapter(name: str, folder: Path, revision: str | None, config: AdapterConfig) -> Adapter:
    modules: dict[str, dict[str, WeightTensor]] = defaultdict(dict)
    for key, tensor in read_file(folder / ADAPTER_WEIGHTS).items():
        match = _NAME.fullmatch(re.sub(r"\.default(?=\.|$)", "", unwrapped(key)))
        if not (match and tensor.is_float and tensor.shape) or "lora_" in match["module"]:
            raise BadInputError(f"{name} holds {key}, which mobilize can't merge. {MERGE_IT}")
        if not tensor.size:
            raise BadInputError(f"{key} of {name} is empty, as when sharded training saves one shard. Save it again.")
        modules[match["module"]][match["part"].replace("vector.weight", "vector")] = tensor
    edits = {
        place(f"{module}.{kind}"): edit
        for module, parts in modules.items()
        for kind in ("weight", "bias")
        if (edit := _read_edit(name, module, kind, parts, config)) != Edit()
    }
    if not edits:
        raise BadInputError(f"{folder / ADAPTER_WEIGHTS} holds no tensors. Save the adapter again.")
    return Adapter(name, folder, revision, config, edits)


def _read_edit(name: str, module: str, kind: str, parts: Tensors, config: AdapterConfig) -> Edit:
    def first(*prefixes: str) -> WeightTensor | None:
        return next((parts[prefix + kind] for prefix in prefixes if prefix + kind in parts), None)

    plain = ("",)
    own = first("modules_to_save.", *plain * config.has_own_copy(module))
    base = first("base_layer.", "token_adapter.base_layer.", "original_module.", *plain * (own is None))
    if kind == "bias":
        bias = parts.get("lora_B.bias")
        return Edit(base, own, addend=(bias, config.scale(module)) if bias else None)
    tokens = None
    if rows := parts.get("token_adapter.trainable_tokens_delta"):
        tokens = TrainedRows(tuple(config.token_ids(module)), rows)
        if len(tokens.ids) != rows.shape[0]:
            raise _mismatch(name, f"{module} has {rows.shape[0]} trained tokens, not {len(tokens.ids)}")
    return Edit(base, own, _read_low_rank(name, module, parts, config), tokens)


def _read_low_rank(name: str, module: str, parts: Tensors, config: AdapterConfig) -> LowRank | None:
    is_embedding = "lora_embedding_A" in parts
    a, b = (parts.get(f"lora_embedding_{letter}" if is_embedding else f"lora_{letter}.weight") for letter in "AB")
    magnitude = parts.get("lora_magnitude_vector")
    if not any(part.startswith("lora_") for part in parts):
        return None
    if not (a and b):
        raise BadInputError(f"{name} lacks one of the two LoRA factors of {module}. Save or download it again.")
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise BadInputError(f"{name} adapts the convolution {module}, which mobilize can't merge. {MERGE_IT}")
    if not a.shape[0] == b.shape[1] == config.rank(module):
        raise _mismatch(name, f"{module} has the rank {a.shape[0]}, not {config.rank(module)}")
    if (magnitude and magnitude.shape) != ((b.shape[0],) if config.use_dora else None):
        raise _mismatch(name, f"use_dora is {bool(config.use_dora)}, which doesn't suit the tensors of {module}")
    return LowRank(a, b, config.scale(module), is_embedding, magnitude)


def _mismatch(name: str, what: str) -> BadInputError:
    return BadInputError(
        f"The weights of {name} don't match its {ADAPTER_CONFIG}: {what}. Use the one that was saved with them."
    )
