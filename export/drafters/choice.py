"""From --draft to a guesser."""

from mobilize.export.architecture.shape import Shape
from mobilize.export.drafters.dspark import planned_dspark
from mobilize.export.model.gpu.signature import FusedGuesser
from mobilize.export.model.guessing.ahead import AheadGuesser
from mobilize.export.model.guessing.guesser import Guesser
from mobilize.export.model.guessing.lookup import Lookup
from mobilize.export.model.guessing.trained import TrainedHead
from mobilize.export.settings import Target
from mobilize.export.weights.recipe import Recipe

# A graph that guesses loses a fixed time in each layer of each step. If a layer reads fewer bytes than this, lookup
# doesn't win that back in free chat.
LEAST_LAYER_BYTES = 10_000_000


def choose_guesser(shape: Shape, recipe: Recipe, step_bytes: int, target: Target) -> Guesser:
    """`step_bytes` is the size of the weights that a plain step reads."""
    pays = target.backend == "cpu" and step_bytes >= LEAST_LAYER_BYTES * shape.layers
    match target.draft or ("lookup" if pays else "none"):
        case "none":
            return FusedGuesser() if target.backend == "gpu" else Guesser()
        case "lookup":
            return AheadGuesser((Lookup(),), step_bytes)
        case "train":
            return AheadGuesser((Lookup(), TrainedHead(shape)), step_bytes)
        case published:
            return AheadGuesser((Lookup(), planned_dspark(published, shape, recipe)), step_bytes)
