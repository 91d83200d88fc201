"""Whether an export calibrates, from its recipe and its flags."""

from mobilize.errors import BadInputError
from mobilize.export.recipe import Recipe
from mobilize.export.settings import Settings


def settle(recipe: Recipe, settings: Settings) -> Recipe:
    """The recipe with `calibrate` decided. Flags win over the recipe."""
    wishes = (settings.calibrate, settings.calibration and True, recipe.calibrate, "int4" in recipe.formats)
    calibrate = next(wish for wish in wishes if wish is not None)
    if recipe.upgrade and "int4" not in recipe.formats:
        raise BadInputError(f"The recipe {recipe.name} sets `upgrade`, and has nothing in int4. Leave that out.")
    if recipe.upgrade and not calibrate:
        raise BadInputError(
            f"{recipe.name} chooses its int8 matrices by measurement, which is part of calibration. Calibrate, or use "
            "--quant int4 --no-calibrate."
        )
    if calibrate and not recipe.formats & {"int4", "int8"}:
        raise BadInputError(f"{recipe.name} rounds nothing to integers, so it can't be calibrated. Use --no-calibrate.")
    return recipe.model_copy(update={"calibrate": calibrate})
