"""A small DSpark that is trained here, from its folder to an app's eyes."""

import pytest
import torch
from transformers import AutoTokenizer

from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.runtime import Engine
from tests.support import training as known
from tests.support.drafters import TINY_DSPARK, save_drafter, tokens_a_step
from tests.support.dspark import train
from tests.support.originals import transformers_model
from tests.support.replies import collect

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def texts(trained_model):
    """Each chat as far as the end of each of its replies, and where that reply starts."""
    tokenizer = AutoTokenizer.from_pretrained(trained_model)
    found = []
    for pieces in known.chats(tokenizer):
        encoded = [tokenizer(piece)["input_ids"] for piece in pieces]
        for end in (2, 4):
            ids = [token for piece in encoded[:end] for token in piece]
            found.append((ids, len(ids) - len(encoded[end - 1]) - 1))
    return found


@pytest.fixture(scope="module")
def bundles(trained_model, texts, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("dspark"), transformers_model(trained_model)
    config = TINY_DSPARK | {"vocab_size": model.config.vocab_size, "num_target_layers": 2, "target_layer_ids": [0]}
    weights = train(model, config, [(torch.tensor(ids), start) for ids, start in texts], steps=400, rate=5e-3)
    drafts = {"none": "none", "lookup": "lookup", "dspark": save_drafter(folder / "drafter", config, weights)}
    return {
        name: export(trained_model, output=folder / f"{name}.litertlm", ctx="1k", draft=draft).path
        for name, draft in drafts.items()
    }


def replies(bundle, **sampler):
    with Engine(bundle) as engine, engine.chat(**sampler) as chat:
        asked = [(known.QUESTION, True), (known.FOLLOW_UP, False), ("Something that it never learnt.", False)]
        return [collect(chat.send(question, think=think, max_tokens=100)) for question, think in asked]


def test_greedy_replies_are_those_of_a_plain_bundle(bundles):
    written = replies(bundles["dspark"])
    assert written[:2] == [(known.THOUGHT, known.ANSWER, []), ("", known.SECOND_ANSWER, [])]
    assert written == replies(bundles["none"])


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_sampled_replies_are_too(bundles, seed):
    sampler = {"temperature": 2, "top_k": 40, "seed": seed}
    assert replies(bundles["dspark"], **sampler) == replies(bundles["none"], **sampler) != replies(bundles["none"])


def test_it_yields_far_more_tokens_a_step_than_lookup(bundles, texts):
    dspark, lookup = (tokens_a_step(GraphRunner(read_bundle(bundles[name])), texts) for name in ("dspark", "lookup"))
    print(f"{dspark:.2f} tokens a step, and {lookup:.2f} with lookup alone")
    assert dspark > 3 * lookup
