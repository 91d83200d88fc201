"""A stand-in for a model that shows, from inside the real runtime, exactly which tokens a model is fed.

Its graph knows a few scripts of token ids. For as long as its cache holds the start of a script it writes that
script's next token. At the first difference it stops, so a reply comes back whole only if every token before it,
in every turn, was right.
"""

import numpy as np
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from mobilize.bundle.manifest import Manifest, Source
from mobilize.bundle.reader import DECODER
from mobilize.export.bundle.pack import pack
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph

SLOTS = 4096


def puppet_bundle(path, chat, *scripts, unsure=False, babble=None):
    """`chat` is a ChatFormat, as export derives it. If `unsure`, a token's logit is 4, and its neighbours' 3, 2...

    It repeats the token `babble` after a prompt whose first two tokens are no script's, such as a benchmark's.
    """
    stop = llm_metadata_pb2.LlmMetadata.FromString(chat.metadata).stop_tokens[0].token_ids.ids[0]
    scripts = [script[: SLOTS + 1] for script in scripts]
    table = np.array([np.pad(script, (0, SLOTS + 1 - len(script)), constant_values=stop) for script in scripts])
    vocabulary = int(max(chat.tokens, table.max() + 1))
    fields = {"recipe": {"name": "none"}, "backend": "cpu", "activations": "fp32", "engine": "direct", "tools": {}}
    folder = path.with_suffix(".parts")  # packing leaves a tokenizer.json there
    folder.mkdir(exist_ok=True)
    parts = {DECODER: folder / DECODER}
    with parts[DECODER].open("wb") as file:
        _decoder(table, stop, vocabulary, unsure, babble or stop).write(file, lambda amount: None)
    source = Source(model="puppet", revision=None, architecture="Puppet", weights={})
    pack(folder / path.name, parts, chat, Manifest(source=source, context=SLOTS, **chat.for_manifest, **fields))
    return (folder / path.name).replace(path)


def _decoder(table, stop, vocabulary, unsure, babble):
    model = ModelFile()
    for name, count in {"prefill_64": 64, "decode": 1}.items():
        g = Graph(model, name)
        fed = g.input("tokens", (1, count), "int32")
        positions = g.input("input_pos", (count,), "int32")
        mask, start = g.input("mask", (1, 1, count, SLOTS)), positions.narrow(0, 0, 1)
        outputs, slot_axes = {}, {"kv_cache_k_0": 2, "kv_cache_v_0": 3}
        for cache, axis in slot_axes.items():
            before, after = (1,) * axis, (1,) * (3 - axis)
            held = g.input(cache, (*before, SLOTS, *after))
            outputs[cache] = g.update(held, fed.cast("float32").reshape(*before, -1, *after), {axis: start})
        if not name.startswith("prefill"):  # the axes are the batch, the scripts, the new tokens and the slots
            differences = g.unary("ABS", outputs["kv_cache_v_0"] - table[None, :, None, :-1]) * g.unary("EXP", mask)
            right, starts_right = (
                g.unary("EXP", g.reduce("SUM", each) * -200) for each in (differences, differences.narrow(3, 0, 2))
            )
            otherwise = g.reduce("REDUCE_MAX", starts_right, axis=1) * (stop - babble) + babble
            following = g.constant(table[None, :, 1:, None]).narrow(2, start, count)
            known = g.reduce("REDUCE_MAX", right * following, axis=1)
            choice = (known - otherwise) * g.reduce("REDUCE_MAX", right, axis=1) + otherwise
            distances = g.unary("ABS", choice.reshape(1, count, 1) - np.arange(vocabulary))
            outputs["logits"] = (distances - 4) * -1 if unsure else distances * -100
        g.publish(outputs)
    return model
