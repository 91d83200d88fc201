"""Prompt lookup for the runtime's speculative decoding: guess that the reply goes on as an earlier passage did.

The runtime expects an embedder and a drafter, and passes vectors between them and the decoder. Here an "embedding" is
only the token's id and the "activations" are only its position, so no weights are stored twice. The decoder keeps the
chat's ids as one more tensor of its state, the history. The runtime runs the drafter once for each guess. The first run
finds all the guesses, and passes the rest on in its activations. `verify` then returns the logits after each guess.

The runtime always asks for the same number of guesses. So a token that no reply needs, `no_guess`, fills the places
that have none, and `verify` gives that token a logit that never wins.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mobilize.bundle.reader import DRAFTER, EMBEDDER
from mobilize.bundle.vocabulary import BYTE_LETTERS, is_byte_level, token_ids
from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph, Tensor
from mobilize.export.model.guesser import Guesser
from mobilize.export.model.positions import LONGEST_STEP, TILE, NewTokens
from mobilize.export.model.signatures import Model, Signature
from mobilize.export.template.chat_format import ChatFormat
from mobilize.progress import Progress

# A passage scores these points for matching the last token, the one before it, and so on.
POINTS = (6, 4, 3, 2, 1, 1, 1, 1)
# The numbers of tokens that `verify` may run, and the score that each needs. LiteRT plans again whenever it changes.
WIDTHS = {1: 0, 4: 8, 8: 17}
GUESSES = max(WIDTHS) - 1
SEARCHED = 16384  # the most recent tokens
NEVER = -1e9  # the logit of `no_guess`


@dataclass(frozen=True)
class LookupGuesser(Guesser):
    no_guess: int = 0  # `for_chat` sets both
    stops: frozenset[int] = frozenset()

    def for_chat(self, chat: ChatFormat, progress: Progress) -> Self:
        if chat.samples:
            progress.note(
                "This model samples by default, and the drafter serves only greedy replies: use --temperature 0."
            )
        return replace(self, no_guess=choose_no_guess(chat), stops=chat.stops)

    def graphs(self, model: Model) -> dict[str, ModelFile]:
        shape, form = model.shape, model.form
        lookup = drafter(shape.layers, shape.vocabulary, form.slots, form.context, self.stops, self.no_guess)
        return super().graphs(model) | {EMBEDDER: embedder(), DRAFTER: lookup}

    def signature(self, g: Graph, length: int, model: Model) -> Signature:
        ids = ids_of(g.input("embeddings", (1, length, GUESSES)))
        return _with_history(Signature(model, NewTokens.declare(ids, model.form.slots)))

    def write_decode(self, file: ModelFile, model: Model) -> None:
        decode = self.signature(Graph(file, "decode"), 1, model)
        verify = self._verify(Graph(file, "verify"), GUESSES + 1, model)
        decode.publish(logits=decode.logits(decode.run()), activations=activations(decode.new.given_positions))
        logits = verify.g.pad(verify.logits(verify.run()), (1, GUESSES + 1, model.shape.vocabulary))
        logits = verify.g.update(logits, verify.g.constant([[[NEVER]] * (GUESSES + 1)]), {2: self.no_guess})
        verify.publish(logits=logits, activations=activations(verify.new.given_positions))

    def _verify(self, g: Graph, length: int, model: Model) -> Signature:
        """Declare a graph that runs one token and only the real guesses, so that with none it costs a `decode`."""
        ids = ids_of(g.input("embeddings", (1, length, GUESSES)))
        positions = g.input("input_pos", (length,), "int32")
        start = positions.narrow(0, 0, 1)
        offsets = g.constant(range(length), "int32")
        guessed = (ids[..., 1:] - self.no_guess).clip(-1, 1)
        offsets = offsets.first(g.reduce("SUM", guessed * guessed) + 1)
        ids = g.gather(ids, offsets)
        mask = g.input("mask", (1, 1, length, model.form.slots))
        verify = Signature(model, NewTokens(ids, positions, mask, start, offsets, in_one_tile=True))
        # The drafter keeps its guesses in one tile, but a constraint can overrule it. Such a step must fail.
        verify.state.lose_if((start % TILE + g.reduce("REDUCE_MAX", offsets) - (TILE - 1)).clip(0, 1))
        return _with_history(verify)

    def file_bytes(self, shape: Shape) -> int:
        return 14_000 * shape.layers  # the operators of `verify`, as measured

    @property
    def for_manifest(self) -> dict[str, Any]:
        return {"guesses": GUESSES, "no_guess": self.no_guess}


def _with_history(s: Signature) -> Signature:
    history = s.g.input(name := history_name(s.shape.layers), (1, 1, 1, s.form.slots))
    s.state.tensors[name] = s.new.write(history, s.new.ids.cast("float32").reshape(1, 1, 1, -1), 3)
    return s


def choose_no_guess(chat: ChatFormat) -> int:
    """Pick a token that no reply needs. An id past the tokenizer's won't do: suppressing any token bars all those."""
    document = json.loads(chat.tokenizer)
    vocabulary = token_ids(document)
    unused = [*range(0xFF, 0xF4, -1), 0xC0, 0xC1, *range(0x0E, 0x1B)]  # bytes that UTF-8 never has, then old controls
    spellings = (BYTE_LETTERS[byte] if is_byte_level(document) else f"<0x{byte:02X}>" for byte in unused)
    for token in (vocabulary[text] for text in spellings if text in vocabulary):
        if token not in chat.suppressed | chat.stops:
            return token
    raise BadInputError(
        "--draft needs a token that no reply uses, such as the byte 0xFF, and this model has none that isn't "
        "suppressed. Leave out --draft."
    )


def history_name(layers: int) -> str:
    return f"kv_cache_c_{layers}"


def embedder() -> ModelFile:
    """The graph that turns each token into an "embedding", which holds the bits of its int32 id.

    It can't hold the id as a float: when a prefill follows a reply, LiteRT-LM skips the embedder for the reply's last
    token, and writes those bits itself.
    """
    model = ModelFile()
    for name, count in (("decode_embedder", 1), (f"prefill_embedder_{LONGEST_STEP}", LONGEST_STEP)):
        g = Graph(model, name)
        g.publish({"embeddings": _repeated(g.input("token_ids", (1, count), "int32")).view("float32")})
    return model


def ids_of(embeddings: Tensor) -> Tensor:
    return embeddings.view("int32")[..., :1].reshape(-1)


def activations(positions: Tensor) -> Tensor:
    return _repeated(positions).cast("float32")


def _repeated(numbers: Tensor) -> Tensor:
    return numbers.reshape(1, -1, 1) * np.ones(GUESSES)


def drafter(layers: int, vocabulary: int, slots: int, context: int, stops: Collection[int], no_guess: int) -> ModelFile:
    """The graph that gives one guess a run, as the highest of its logits."""
    model = ModelFile()
    g = Graph(model, "mtp_drafter")
    both = g.input("activations", (1, 1, 2 * GUESSES))  # the last token's embedding, and then the last activations
    g.input("input_pos", (1,), "int32")
    g.input("mask", (1, 1, 1, slots))
    given = both[..., GUESSES:].reshape(-1)
    inputs = [ids_of(both).cast("float32"), given, g.input(history_name(layers), (1, 1, 1, slots))]

    later, (_, passed_on, _) = g.subgraph("later", inputs)
    later.returns(later.concat([passed_on[..., 1:], later.constant([no_guess])], 0))
    first, (token, state, history) = g.subgraph("first", inputs)
    position = state[..., :1] + 1
    guesses, score = _best_passage(history, token, position)
    first.returns(_worth_checking(guesses, score, position, no_guess, context, stops))

    (guesses,) = g.branch(given[..., :1] < 0, later, first, inputs)
    # `no_guess` gets the second-highest logit, so it wins if the runtime suppresses the guess.
    ranked = g.concat([guesses[..., :1], g.constant([no_guess])], 0).reshape(-1, 1)
    logits = g.scatter(g.constant([2, 1]), (ranked * [0, 0, 1]).cast("int32"), (1, 1, vocabulary))
    rest = g.concat([g.constant([-1]), guesses[..., 1:]], 0)  # -1 is no position, so it marks a later run
    g.publish({"logits": logits, "projected_activations": rest.reshape(1, 1, -1)})
    return model


def _best_passage(history: Tensor, token: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """Find the earlier passage that is most like the last tokens. Returns the tokens after it, and its score.

    `token` is at `position`, and `history` holds the ids before it. A token that isn't known yet is returned as -1.
    """
    g = history.graph
    length = min(history.shape[-1], SEARCHED)
    lags = len(POINTS)
    skipped = (position - length).clip(0)
    known = position - skipped
    places = np.arange(length)
    recent = history.narrow(3, skipped.cast("int32"), length).reshape(-1)
    is_known = (known - places).clip(0, 1)
    ids = g.concat([g.constant([-1] * lags), (recent + 1) * is_known - 1, g.constant([-1] * GUESSES)], 0)
    last = g.concat([ids.narrow(0, (known + 1).cast("int32"), lags - 1), token], 0)
    # Row i has the ids that lie lags - i before each place. Of equal scores, the latest wins.
    before = g.concat([ids.narrow(0, row, length).reshape(1, -1) for row in range(lags)], 0)
    lost = g.unary("ABS", before - last.reshape(-1, 1)).clip(high=1) * np.array(POINTS[::-1])[:, None]
    scores = ((sum(POINTS) + places / (2 * length)) - g.reduce("SUM", lost, 0).reshape(-1)) * is_known
    score, place = g.top(scores, 1)
    return ids.narrow(0, place + lags, GUESSES), score


def _worth_checking(
    guesses: Tensor, score: Tensor, position: Tensor, no_guess: int, context: int, stops: Collection[int]
) -> Tensor:
    """Keep the guesses that `verify` should run, and replace the rest with `no_guess`.

    A step must stay in one tile and under the cap. No stop token is guessed, since the runtime would go on past it.
    """
    g = guesses.graph
    widths = [min(width for width in WIDTHS if width > index + 1) for index in range(GUESSES)]
    room = (TILE - position % TILE).clip(high=(context - 1) - position)
    fits = (room - np.arange(1, GUESSES + 1)).clip(0, 1)
    likely = (g.unary("FLOOR", score) - (np.array([WIDTHS[width] for width in widths]) - 1)).clip(0, 1)
    distances = g.unary("ABS", guesses.reshape(-1, 1) - np.array([-1, *sorted(stops)]))
    barred = g.reduce("REDUCE_MAX", (1 - distances).clip(0)).reshape(1, -1)
    barred_so_far = g.reduce("REDUCE_MAX", barred * np.tri(GUESSES)).reshape(-1)
    kept: Tensor = fits * likely * (1 - barred_so_far)
    return (guesses - no_guess) * kept + no_guess
