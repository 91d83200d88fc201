"""Prompt lookup for the runtime's speculative decoding: guess that the reply goes on as an earlier passage did.

The runtime has slots for an embedder and a drafter, and passes vectors between them and the decoder. Here an
"embedding" is only the token's id and the "activations" are only its position, so no weights are stored twice. The
decoder keeps the chat's ids as one more tensor of its state. The drafter is run once for each guess. Its first run
finds them all, and passes the rest on in its activations.

The runtime has no way to leave a guess out. So a token that no reply needs stands for no guess, and `verify`
never picks that one.
"""

import json
from collections.abc import Collection

import numpy as np

from mobilize.bundle.vocabulary import BYTE_LETTERS, is_byte_level, token_ids
from mobilize.errors import BadInputError
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph, Tensor
from mobilize.export.model.positions import LONGEST_STEP, TILE
from mobilize.export.template.chat_format import ChatFormat

# A passage scores these points for matching the last token, the one before it, and so on.
POINTS = (6, 4, 3, 2, 1, 1, 1, 1)
# How many tokens `verify` gets, and the least score for each. They are few, since LiteRT plans again at a change.
WIDTHS = {1: 0, 4: 8, 8: 17}
GUESSES = max(WIDTHS) - 1
SEARCHED = 16384  # the most recent tokens


def choose_no_guess(chat: ChatFormat) -> int:
    """It can't be an id past the tokenizer's, since the runtime bars all those whenever it suppresses a token."""
    if usable := [token for token in needless_tokens(chat.tokenizer) if token not in chat.suppressed | chat.stops]:
        return usable[0]
    raise BadInputError(
        "--draft needs a token that no reply uses, such as the byte 0xFF, and this model has none that isn't "
        "suppressed. Leave out --draft."
    )


def history_name(layers: int) -> str:
    return f"kv_cache_c_{layers}"


def embedder() -> ModelFile:
    """An embedding holds the bits of an int32 id, and not its value as a float.

    LiteRT-LM skips the embedder for a reply's last token when a prefill follows, and writes just those bits.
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
    # No guess comes second, and so wins if the runtime suppresses the first.
    ranked = g.concat([guesses[..., :1], g.constant([no_guess])], 0).reshape(-1, 1)
    g.publish(
        {
            "logits": g.scatter(g.constant([2, 1]), (ranked * [0, 0, 1]).cast("int32"), (1, 1, vocabulary)),
            "projected_activations": g.concat([g.constant([-1]), guesses[..., 1:]], 0).reshape(1, 1, -1),
        }
    )
    return model


def _best_passage(history: Tensor, token: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """What followed the passage that is most like the last tokens, and its score. -1 fills in for what is not known.

    `history` holds the ids before `position`, which is that of `token`.
    """
    g, length, lags = history.graph, min(history.shape[-1], SEARCHED), len(POINTS)
    skipped = (position - length).clip(0)
    known, places = position - skipped, np.arange(length)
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
    """The guesses that `verify` should get, and `no_guess` for the rest.

    A step stays in one tile and under the cap. A stop token is never guessed, since the runtime would go on past it.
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


def needless_tokens(tokenizer: bytes) -> list[int]:
    """Those that no reply needs: first the bytes that UTF-8 never has, and then obsolete control characters."""
    document = json.loads(tokenizer)
    vocabulary, byte_level = token_ids(document), is_byte_level(document)
    unused = [*range(0xFF, 0xF4, -1), 0xC0, 0xC1, *range(0x0E, 0x1B)]
    spellings = (BYTE_LETTERS[byte] if byte_level else f"<0x{byte:02X}>" for byte in unused)
    return [vocabulary[text] for text in spellings if text in vocabulary]
