"""The library frees the parts of a bundle that the weight cache holds. No path through a graph may read them."""

import numpy as np
import pytest

from mobilize.bundle.reader import DECODER, read_bundle
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.guessing.ahead import MEMO
from tests.export.model.test_guessing import CAP, more_of
from tests.export.model.test_logits import MODELS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafters import TINY_DSPARK, save_drafter, sure_weights

WIDE = {"hidden_size": 128, "intermediate_size": 256}
CASES = {
    "a window": (MODELS["Mistral with a window"] | WIDE, {"quant": "fp32"}),
    "convolutions": (MODELS["LFM2"] | WIDE, {"quant": "int4", "draft": "lookup"}),
    "a trained head": (MODELS["tied, f16"] | WIDE, {"draft": "train", "draft_tokens": "2k"}),
    "a GPU bundle on the CPU": (MODELS["Gemma 3"] | WIDE, {"backend": "gpu"}),
    "DSpark": ({"num_hidden_layers": 4}, {"draft": "dspark"}),
}


def results(graph, cache, guesses):
    """The logits and the guesses of a text that is prefilled and decoded in turns, through every tile."""
    runner, random, text, found = GraphRunner({DECODER: graph}, cache=cache), np.random.default_rng(0), [], []
    while len(text) < CAP - 200:
        runner.prefill(prompt := more_of(text, random, random.choice([3, 40, 140])))
        for token in (reply := more_of(text + prompt, random, 30)):
            found += [runner.decode(token), runner.read_state(MEMO).ravel() if guesses else []]
        text += prompt + reply
    return np.concatenate(found)


@pytest.mark.parametrize("name", CASES)
def test_a_thin_file_gives_the_same_logits_and_guesses(desktop, tmp_path, name):
    keys, options = CASES[name]
    if options.get("draft") == "dspark":
        options = {"draft": save_drafter(tmp_path / "drafter", weights=sure_weights(TINY_DSPARK))}
    folder = tiny_checkpoint(tmp_path / "model", **keys)
    bundle = read_bundle(export(folder, output=tmp_path, ctx=CAP, calibrate=False, verify=False, **options).path)
    with desktop.shell("mobilize.android.Shell") as shell:
        holes = np.array(shell(verb="holes", text=str(bundle.path))["value"]) - bundle.decoder.offset
    content, graph, guesses = bytearray(bundle.read(bundle.decoder)), tmp_path / "graph.tflite", "draft" in options
    graph.write_bytes(content)
    whole = results(graph, tmp_path / "cache", guesses)

    for start, end in holes:
        content[start:end] = bytes(end - start)
    graph.write_bytes(content)
    assert np.array_equal(results(graph, tmp_path / "cache", guesses), whole)
    assert not np.array_equal(results(graph, tmp_path / "a cache from the thin file", guesses), whole)
