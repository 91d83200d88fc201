"""Recipes, which say what format each weight matrix is stored in, and the weights that plain rounding gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mobilize.config import presets, read_toml, suggestion
from mobilize.errors import BadInputError
from mobilize.export.checkpoint import StoredTensor
from mobilize.export.quantize import BLOCK, Floats, Format, Matrix, round_rows


class Rule(BaseModel, frozen=True, extra="forbid"):
    tensors: str  # a pattern such as "*.down_proj.weight"
    format: Format


class Recipe(BaseModel, frozen=True, extra="forbid"):
    version: Literal[1] = 1
    name: str = ""  # the file's, unless set
    format: Format
    rules: tuple[Rule, ...] = ()

    def format_of(self, tensor: str) -> Format:
        """The format of the first rule that matches, or else the recipe's own."""
        return next((rule.format for rule in self.rules if fnmatchcase(tensor, rule.tensors)), self.format)


def load_recipe(name: str | Path) -> Recipe:
    """A preset by its name, or a TOML file."""
    shipped = presets("recipes")
    path = shipped.get(str(name).lower(), Path(name))
    if path.suffix.lower() != ".toml":
        raise BadInputError(
            f"{str(name)!r} is not a recipe.{suggestion(str(name), shipped)} "
            f"Choose from {', '.join(shipped)}, or give a .toml file."
        )
    recipe = read_toml(path, Recipe)
    return recipe if recipe.name else recipe.model_copy(update={"name": path.stem})


@dataclass(frozen=True)
class RoundedWeights:
    """A checkpoint's weights, each rounded to the nearest value of its format."""

    tensors: Mapping[str, StoredTensor]
    recipe: Recipe

    def matrix(self, name: str) -> Matrix:
        tensor, format = self.tensors[name], self.recipe.format_of(name)
        rows, columns = tensor.shape
        if format == "int4" and columns % BLOCK:
            raise BadInputError(f"{name} has {columns} columns; int4 needs a multiple of {BLOCK}. Use --quant int8.")
        return Matrix(name, rows, columns, format, lambda: (round_rows(s, format, name) for s in tensor.slices()))

    def vector(self, name: str) -> Floats | None:
        return self.tensors[name].read() if name in self.tensors else None
