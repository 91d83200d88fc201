"""A guesser proposes the next few tokens so that one step can check them all. It writes a bundle's signatures."""

from typing import Any, Self

from mobilize.bundle.reader import DECODER
from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph
from mobilize.export.model.positions import NewTokens
from mobilize.export.model.signatures import Model, Signature
from mobilize.export.template.chat_format import ChatFormat
from mobilize.progress import Progress


class Guesser:
    """Makes no guesses: `prefill_N` puts N tokens in the state, and `decode` takes one token and returns logits."""

    def for_chat(self, chat: ChatFormat, progress: Progress) -> Self:
        """Take what the graphs need from the tokenizer, or refuse the model. The costs are known without this."""
        return self

    def graphs(self, model: Model) -> dict[str, ModelFile]:
        """The bundle's LiteRT files, each by the runtime's name for its type."""
        file = ModelFile()
        for length in model.form.prefill_lengths:
            prefill = self.signature(Graph(file, f"prefill_{length}"), length, model)
            prefill.update_state()
            prefill.publish()
        self.write_decode(file, model)
        return {DECODER: file}

    def signature(self, g: Graph, length: int, model: Model) -> Signature:
        """Declare the inputs of a graph that takes `length` tokens, including any state of the guesser's own."""
        ids = g.input("tokens", (1, length), "int32").reshape(-1)
        return Signature(model, NewTokens.declare(ids, model.form.slots))

    def write_decode(self, file: ModelFile, model: Model) -> None:
        decode = self.signature(Graph(file, "decode"), 1, model)
        decode.publish(logits=decode.logits(decode.run()))

    def file_bytes(self, shape: Shape) -> int:
        """What the guesser's operators and weights add to the bundle."""
        return 0

    @property
    def for_manifest(self) -> dict[str, Any]:
        return {}
