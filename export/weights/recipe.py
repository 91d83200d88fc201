"""Recipes, which say what format each weight matrix is stored in."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from mobilize.base.data_files import lower_keys
from mobilize.base.toml_files import load_toml, presets
from mobilize.base.validation import AnyCase, suggestion, validate
from mobilize.bundle.manifest import Manifest
from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.matrix import BLOCK, INT4_FORMATS, INTEGER_FORMATS, Format
from mobilize.export.weights.budget import upgrades, weight_bytes
from mobilize.progress import SILENT, Progress

MAX_RULES = 4096
SMALL_MODEL = 500_000_000  # parameters. Such a model loses the most in int4, and is quick to calibrate.
MORE_TOKENS = 36864  # to calibrate on, for small models and for int4-row, which loses more than int4


class _Table(BaseModel, frozen=True, extra="forbid"):
    _keys_in_any_case = model_validator(mode="before")(lower_keys)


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
    untied_embedding: Annotated[Format | None, AnyCase] = None  # wins over the rules if the head is another matrix
    rotation: Literal[0, 16, 32, 64, 128, 256] = 128  # the channels that are rotated together; 0 turns it off
    calibrate: bool | None = None  # unless set, whenever something is in int4
    calibration_tokens: Annotated[int, Field(ge=1024, le=1 << 20)] = 12288
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """The recipe that a bundle was made with. One from another version may have keys that today's lack."""
        known = {key: value for key, value in manifest.recipe.items() if key in cls.model_fields}
        return cls.model_validate(known | {"calibrate": manifest.calibration is not None})

    @property
    def formats(self) -> set[Format]:
        return {self.format, *(rule.format for rule in self.rules), self.untied_embedding or self.format}

    @property
    def calibrates(self) -> bool:
        return bool(self.choose_calibration(None).calibrate)

    @property
    def needs_calibration(self) -> bool:
        """Whether the recipe is pointless uncalibrated: without its upgrades it would be plain int4."""
        return bool(self.upgrade) and self.format != "int4-row"

    def format_of(self, tensor: str) -> Format:
        return next((rule.format for rule in self.rules if rule.matches(tensor)), self.format)

    def plan(self, shape: Shape) -> dict[str, Format]:
        """The format of each matrix of a model. Refuses a recipe that can't do for this model what it says."""
        matrices, table, head = shape.matrices, shape.embedding, shape.lm_head
        for rule in self.rules:
            if not any(map(rule.matches, [*matrices, head.weight])):
                near = suggestion(rule.tensors, {f"*.{name.split('.')[-2]}" for name in matrices})
                raise BadInputError(
                    f"The rule for `{rule.tensors}` in the recipe {self.name} matches no matrix.{near} Matrices have "
                    f"names such as {shape.blocks[1].output.linears[0].name}, {table.name} and {head.name}."
                )
        formats = {name: self.format_of(name) for name in matrices}
        names_head = any(rule.matches(head.weight) for rule in self.rules)
        if shape.tied and names_head and self.format_of(head.weight) != formats[table.weight]:
            raise BadInputError(
                f"The recipe {self.name} gives {head.name} and {table.name} different formats, and in this model they "
                "are one matrix. Give both the same format."
            )
        if self.untied_embedding and not shape.tied:
            formats[table.weight] = self.untied_embedding
        for name, matrix in matrices.items():
            if formats[name] in INT4_FORMATS and matrix.columns % BLOCK:
                raise BadInputError(
                    f"{name} has {matrix.columns} columns; int4 needs a multiple of {BLOCK}. Use --quant int8."
                )
        return formats

    def without_effect(self, shape: Shape) -> Iterator[str]:
        """A note for each part of the recipe that changes nothing in this export."""
        names = [*shape.matrices, shape.lm_head.weight]
        for rule in self.rules:
            given = {self.format_of(name) for name in names if rule.matches(name)}
            if given and rule.format not in given:
                yield f"The rule for `{rule.tensors}` in the recipe {self.name} has no effect: earlier rules win."
        if "calibration_tokens" in self.model_fields_set and not self.calibrate:
            yield f"`calibration_tokens` in the recipe {self.name} has no effect without --calibrate."

    def likely_formats(self, shape: Shape, spare: int | None = None) -> dict[str, Format]:
        """Like `plan`, with about as many bytes moved to int8 as calibration will move, though in other matrices.

        `spare` is the bytes to spend on that, where a size limit takes the place of `upgrade`.
        """
        formats = self.plan(shape)
        costs = {m.weight: m.rows * m.columns for m in shape.block_matrices}
        spare = int(self.upgrade * weight_bytes(shape, formats)) if spare is None else spare
        return formats | upgrades(shape, formats, costs, spare)

    def sized_for(self, shape: Shape) -> "Recipe":
        """The recipe with `calibration_tokens` decided."""
        more = "int4-row" in self.formats or (shape.parameters < SMALL_MODEL and "int4" in self.formats)
        given = "calibration_tokens" in self.model_fields_set
        return self.model_copy(update={"calibration_tokens": MORE_TOKENS}) if more and not given else self

    def choose_calibration(self, asked: bool | None) -> "Recipe":
        """The recipe with `calibrate` decided. What the user `asked` for wins."""
        wishes = asked, self.calibrate, bool(self.formats & INT4_FORMATS)
        calibrate = next(wish for wish in wishes if wish is not None)
        if self.upgrade and not self.formats & INT4_FORMATS:
            raise BadInputError(f"The recipe {self.name} sets `upgrade`, and has nothing in int4. Leave that out.")
        if self.needs_calibration and not calibrate:
            raise BadInputError(
                f"{self.name} chooses its int8 matrices by measurement, which is part of calibration. Calibrate, or "
                "use --quant int4 --no-calibrate."
            )
        if calibrate and not self.formats & INTEGER_FORMATS:
            raise BadInputError(f"{self.name} rounds nothing to integers, and can't be calibrated. Use --no-calibrate.")
        return self.model_copy(update={"calibrate": calibrate, "upgrade": self.upgrade if calibrate else 0})


def load_recipe(name: str | Path, progress: Progress = SILENT) -> Recipe:
    """Load a preset by its name, or a TOML file. The key `shortlist`, which 0.2.0 had, is dropped with a note."""
    shipped = presets("recipes")
    path = shipped.get(str(name).strip().lower(), Path(name).expanduser())
    if path.suffix.lower() != ".toml":
        raise BadInputError(
            f"{str(name)!r} is not a recipe.{suggestion(str(name), shipped)} "
            f"Choose from {', '.join(shipped)}, or give a .toml file."
        )
    stored = load_toml(path)
    current = {key: value for key, value in stored.items() if key.strip().lower() != "shortlist"}
    if len(current) < len(stored):
        progress.note(f"`shortlist` in {path} is ignored, since every token now gets an exact logit. Remove that line.")
    recipe = validate(Recipe, current, str(path))
    return recipe if recipe.name else recipe.model_copy(update={"name": path.stem})
