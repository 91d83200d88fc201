"""A DSpark drafter's weights: checking them, and choosing how the bundle stores them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open

from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Attention, Linear, Shape
from mobilize.export.arrays import Floats
from mobilize.export.checkpoint.names import unwrapped
from mobilize.export.checkpoint.tensors import (
    Tensors,
    WeightTensor,
    check_tensors,
    read_tensors,
    same_values,
    weight_files,
)
from mobilize.export.drafters.dspark_config import EMBEDDING, HEAD, TOKEN_IDS, DSparkConfig
from mobilize.export.litert.matrix import BLOCK, INTEGER_FORMATS, Format
from mobilize.export.model.guessing.dspark import PREFIX, DSpark, DSparkShape
from mobilize.export.weights.basis import Basis
from mobilize.export.weights.recipe import Recipe
from mobilize.export.weights.stream import Weights

# speculators may save these too. They repeat TOKEN_IDS and the model's own tensors.
_FOR_TRAINING = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")


def choose_formats(shape: DSparkShape, recipe: Recipe) -> dict[Linear, Format]:
    """Follow a recipe of floats. With integers, what a round reads most is int4, since an error costs only a guess."""
    read_most = {*shape.block_matrices, shape.markov_head}

    def format_of(linear: Linear) -> Format:
        if linear == shape.confidence:
            return "fp32"
        if recipe.format not in INTEGER_FORMATS:
            return recipe.format
        return "int4" if linear in read_most and linear.columns % BLOCK == 0 else "int8"

    return {linear: format_of(linear) for linear in shape.matrices.values()}


def read_weights(
    folder: Path, config: DSparkConfig, model: Shape, model_tensors: Tensors, recipe: Recipe
) -> tuple[DSpark, Weights]:
    """The drafter as its weights show it, and those weights. Refuses any that its config doesn't describe."""
    tensors = {_standard_name(name): tensor for name, tensor in read_tensors(folder).items()}
    for name in _FOR_TRAINING:
        tensors.pop(PREFIX + name, None)
    own_tables = []
    for table, original in ((EMBEDDING, model.embedding), (HEAD, model.head.linears[0])):
        if (name := f"{PREFIX}{table}.weight") in tensors:
            if same_values(tensors[name], model_tensors[original.weight]):
                del tensors[name]
            else:
                own_tables.append(table)
    shape = config.drafter_shape(model, own_tables)
    if shape.token_ids in tensors:
        tensors[shape.token_ids] = _token_ids(folder, config)
    check_tensors(tensors, shape, config.source)
    if not config.rope_is_neox_style:
        tensors |= _with_halves_paired(tensors, shape)
    formats = choose_formats(shape, recipe)
    rotated = [m for m in formats if formats[m] in INTEGER_FORMATS and m not in shape.looked_up and recipe.rotation]
    bases = {linear.weight: Basis(np.ones(linear.columns, np.float32), recipe.rotation) for linear in rotated}
    return DSpark(shape, formats), Weights(tensors, {m.weight: format for m, format in formats.items()}, bases)


def _standard_name(name: str) -> str:
    """Early versions of SpecForge kept the Markov and confidence heads in `logit_head`."""
    return PREFIX + unwrapped(name).removeprefix("model.").removeprefix("logit_head.")


def _token_ids(folder: Path, config: DSparkConfig) -> WeightTensor:
    """The id that each row of a shortened head scores. The file has integers: each id, less its row's index."""
    offsets = np.zeros(0, np.int64)
    for name in weight_files(folder):
        with safe_open(folder / name, "np") as file:
            for key in file.offset_keys():
                if _standard_name(key) == PREFIX + TOKEN_IDS and file.get_slice(key).get_dtype() in ("I32", "I64"):
                    offsets = file.get_tensor(key).ravel()
    ids = (offsets + np.arange(len(offsets))).astype(np.float32)
    if not len(ids) or ids.min() < 0 or ids.max() >= config.vocab_size:
        raise BadInputError(
            f"{TOKEN_IDS} of {config.source} must hold whole numbers that lead into its vocabulary of "
            f"{config.vocab_size}. Download the drafter again."
        )
    return WeightTensor(ids.shape, "F32", lambda start, count: ids[start : start + count])


def _with_halves_paired(tensors: Tensors, shape: DSparkShape) -> dict[str, WeightTensor]:
    """Reorder the channels of queries and keys for a RoPE that pairs a head's two halves, and not neighbours.

    Both are reordered alike, so the scores stay the same.
    """
    reordered = {}
    for block in shape.blocks:
        if isinstance(block.mixer, Attention):
            q, k, _ = block.inputs.linears
            norms = [norm.weight for norm in (block.q_norm, block.k_norm) if norm]
            for name in filter(None, [q.weight, q.bias, k.weight, k.bias, *norms]):
                rows = partial(_even_rows_first, tensors[name], block.mixer.head_dim)
                reordered[name] = replace(tensors[name], rows=rows)
    return reordered


def _even_rows_first(tensor: WeightTensor, head_dim: int, start: int, count: int) -> Floats:
    skipped = start % head_dim
    heads = -(-(skipped + count) // head_dim)
    order = np.arange(heads * head_dim).reshape(heads, -1, 2).transpose(0, 2, 1).ravel()
    return tensor.rows(start - skipped, heads * head_dim)[order[skipped : skipped + count]]
