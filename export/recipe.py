"""Recipes, which say what format each weight matrix is stored in, and the weights that plain rounding gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from mobilize.config import AnyCase, presets, read_toml, suggestion
from mobilize.errors import BadInputError
from mobilize.export.checkpoint import StoredTensor
from mobilize.export.linear import EMBEDDING, HEAD
from mobilize.export.quantize import BLOCK, Floats, Format, Matrix, round_rows
from mobilize.export.text_files import lower_keys
from mobilize.shape import Shape

MAX_RULES = 4096
_TABLE, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"


class _Table(BaseModel, frozen=True, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, value: Any) -> Any:
        return lower_keys(value)


class Rule(_Table, frozen=True):
    tensors: Annotated[str, Field(max_length=200), AnyCase]  # a pattern such as "*.down_proj"
    format: Annotated[Format, AnyCase]

    def matches(self, tensor: str) -> bool:
        return fnmatchcase(tensor, self.tensors) or fnmatchcase(tensor.removesuffix(".weight"), self.tensors)


class Recipe(_Table, frozen=True):
    version: Literal[1] = 1
    name: str = ""  # the file's, unless set
    format: Annotated[Format, AnyCase]
    rules: Annotated[tuple[Rule, ...], Field(max_length=MAX_RULES)] = ()
    # How much the weights may grow, as a share of their size, by moving sensitive matrices from int4 to int8.
    upgrade: Annotated[float, Field(ge=0, le=1)] = 0
    calibrate: bool | None = None  # unless set, whenever something is in int4
    calibration_tokens: Annotated[int, Field(ge=1024, le=1 << 20)] = 12288
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0

    @property
    def formats(self) -> set[Format]:
        return {self.format, *(rule.format for rule in self.rules)}

    def format_of(self, tensor: str) -> Format:
        """The format of the first rule that matches, or else the recipe's own."""
        return next((rule.format for rule in self.rules if rule.matches(tensor)), self.format)

    def plan(self, shape: Shape) -> dict[str, Format]:
        """The format of each matrix of a model. Refuses what would do something other than it says."""
        sizes = {name: size for name, size in shape.tensors().items() if len(size) == 2}
        for rule in self.rules:
            if not any(map(rule.matches, [*sizes, _HEAD])):
                near = suggestion(rule.tensors, {f"*.{name.split('.')[-2]}" for name in sizes})
                raise BadInputError(
                    f"The rule for `{rule.tensors}` in the recipe {self.name} matches no matrix.{near} Matrices have "
                    "names such as model.layers.0.mlp.down_proj, model.embed_tokens and lm_head."
                )
        formats = {name: self.format_of(name) for name in sizes}
        if shape.tied and any(r.matches(_HEAD) for r in self.rules) and self.format_of(_HEAD) != formats[_TABLE]:
            raise BadInputError(
                f"The recipe {self.name} gives {HEAD} and {EMBEDDING} different formats, and in this model they are "
                "one matrix. Give both the same format."
            )
        for name, (_, columns) in sizes.items():
            if formats[name] == "int4" and columns % BLOCK:
                raise BadInputError(
                    f"{name} has {columns} columns; int4 needs a multiple of {BLOCK}. Use --quant int8."
                )
        return formats


def load_recipe(name: str | Path) -> Recipe:
    """A preset by its name, or a TOML file."""
    shipped = presets("recipes")
    path = shipped.get(str(name).strip().lower(), Path(name).expanduser())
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
        return Matrix(name, rows, columns, format, lambda: (round_rows(s, format, name) for s in tensor.slices()))

    def vector(self, name: str) -> Floats | None:
        return self.tensors[name].read() if name in self.tensors else None
