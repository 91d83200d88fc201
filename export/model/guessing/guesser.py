"""A guesser writes a bundle's signatures. This one makes no guesses."""

from typing import Any, ClassVar

from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph
from mobilize.export.model.forms import Form
from mobilize.export.model.positions import NewTokens
from mobilize.export.model.signatures import Model, Signature
from mobilize.export.model.state import Carried


class Guesser:
    """`prefill_N` puts N tokens in the state, and `decode` takes one token and returns logits."""

    signature: ClassVar[type[Signature]] = Signature

    def graph(self, model: Model) -> ModelFile:
        file = ModelFile()
        # The longest comes first: the GPU backend reuses a graph's working memory for later graphs that fit in it.
        prefills = {length: Carried(Graph(file, f"prefill_{length}")) for length in model.form.prefill_lengths}
        decode = Carried(Graph(file, "decode"))
        self.write_decode(model, NewTokens.declare(decode.g, 1, model.form.slots), decode)
        for length, prefill in prefills.items():
            new = NewTokens.declare(prefill.g, length, model.form.slots)
            for name, type in decode.types.items():
                prefill.read(name, *type)
            self.write_prefill(self.signature(model, new, prefill))
            prefill.publish()
        return file

    def write_decode(self, model: Model, new: NewTokens, carried: Carried) -> None:
        step = self.signature(model, new, carried)
        carried.publish(logits=step.logits(step.run()))

    def write_prefill(self, step: Signature) -> None:
        step.update_state()

    def file_bytes(self, shape: Shape) -> int:
        """What the guesser's operators and weights add to the bundle."""
        return 0

    @property
    def weight_bytes(self) -> int:
        """What its own weights add to the weight cache, and to the memory in use."""
        return 0

    def state_bytes(self, shape: Shape, form: Form) -> int:
        return 0

    @property
    def for_manifest(self) -> dict[str, Any]:
        return {}
