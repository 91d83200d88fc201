"""A bundle that guesses, in the runtime. Whatever a chat does, it must write what the plain bundle writes."""

import random
from contextlib import ExitStack
from itertools import islice

import litert_lm
import pytest

from mobilize.export import export
from mobilize.runtime import ContextFullError, Engine
from tests.conftest import SMOL
from tests.export.model.test_logits import MODELS
from tests.support import training as known
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.replies import collect

PASSAGE = "The harbour lights came on one by one, and the ferry, late as ever, slid past the breakwater."
REPEAT = f"Repeat this text exactly: {PASSAGE}"
SCHEMA = {"type": "object", "properties": {"ferry": {"type": "string", "maxLength": 60}}, "required": ["ferry"]}
OPTIONS = [
    {},
    {},
    {"json_schema": SCHEMA},
    {"regex": r"The [a-z ,]+\."},
    {"repetition_penalty": 1.3},
    {"stop": "ferry"},
]


def pair(model, folder, **options):
    paths = {draft: folder / f"{draft}.litertlm" for draft in ("none", "lookup")}
    return [export(model, output=path, draft=draft, verify=False, **options).path for draft, path in paths.items()]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return pair(SMOL, tmp_path_factory.mktemp("smol"), ctx=384)


def transcript(engine, seed, turns, options=({},), messages=(REPEAT, "Say that again.", "Why is the ferry late?")):
    """Several chats that share a start take turns, are cut short, and run into the cap."""
    draw, seen = random.Random(seed), []
    rules = [{"role": "system", "content": f"You help people at a port. {PASSAGE}"}]
    with ExitStack() as stack:
        chats = []
        for _ in range(turns):
            if len(chats) < 2 - engine.one_chat_at_a_time and (not chats or draw.random() < 0.4):
                manner = draw.choice([{"temperature": 0}, {"temperature": 0.8, "seed": draw.randrange(99)}])
                chats.append(stack.enter_context(engine.chat(rules, **manner)))
            chat = draw.choice(chats)
            reply = chat.send(draw.choice(messages), max_tokens=draw.choice([3, 20, 40, 90]), **draw.choice(options))
            leaves = draw.random() < 0.25
            try:
                seen.append([chunk.text for chunk in islice(reply, 5 if leaves else None)])
                seen.append(leaves or (chat.usage.ending, chat.usage.prompt_tokens, chat.usage.reply_tokens))
            except ContextFullError:
                seen.append("full")
                chats.remove(chat)
            reply.close()
    return seen


def test_a_real_model_writes_the_same_through_random_chats(smol):
    found = []
    for bundle in smol:
        with Engine(bundle) as engine:
            found.append(transcript(engine, 1, 20, OPTIONS))
    assert found[0] == found[1]
    assert sum(len(each) for each in found[0] if isinstance(each, list)) > 100


@pytest.mark.parametrize("name", ["Gemma 3", "LFM2"])
def test_so_do_rings_and_convolutions(start, tmp_path, name):
    folder = tiny_checkpoint(tmp_path / "model", **MODELS[name])
    write_json(folder / "generation_config.json", {"suppress_tokens": [*range(260), *range(266, 384)]})
    found = []
    for bundle in pair(folder, tmp_path, ctx=640):
        with start(bundle) as engine:
            found.append(transcript(engine, 0, 14, messages=("a", "b c")))
    assert found[0] == found[1]
    assert "full" in found[0]


def test_thoughts_and_tool_calls_are_the_same(trained_model, tmp_path):
    with Engine(export(trained_model, output=tmp_path, ctx="1k", draft="lookup").path) as engine:
        with engine.chat(temperature=0, think=True) as chat:
            assert collect(chat.send(known.QUESTION)) == (known.THOUGHT, known.ANSWER, [])
            assert collect(chat.send(known.FOLLOW_UP)) == (known.SECOND_THOUGHT, known.SECOND_ANSWER, [])
        with engine.chat(temperature=0, tools=[known.TOOL]) as chat:
            assert collect(chat.send(known.TOOL_QUESTION))[2] == [("weather", {"city": known.CITY})]
            assert collect(chat.send({"role": "tool", "content": "rain"}))[1] == known.TOOL_ANSWERS["rain"]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_googles_own_api_needs_no_switch(smol, tmp_path, temperature):
    sampler, texts = litert_lm.SamplerConfig(40 if temperature else 1, 0.95, temperature or 1, 3), []
    for bundle in smol:
        with (
            litert_lm.Engine(str(bundle), cache_dir=str(tmp_path)) as engine,
            engine.create_conversation(sampler_config=sampler, max_output_tokens=40) as conversation,
        ):
            texts.append([conversation.send_message(text)["content"][0]["text"] for text in (REPEAT, "Once more.")])
    assert texts[0] == texts[1]
    assert "the ferry, late as ever" in texts[0][0]


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_attention_stays_right_as_its_dynamic_size_grows(start, tmp_path, draft):
    """XNNPACK sizes some of its memory at the first run, so a short first chat must not spoil a long one."""
    folder = tiny_checkpoint(tmp_path / "model")
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(260))})
    bundle, replies = export(folder, output=tmp_path, ctx="8k", draft=draft, verify=False).path, []
    texts = ["".join(random.Random(size).choices("0123456789", k=size)) for size in (1, 1950, 2100, 4050, 7900)]
    for order in (texts, texts[::-1]):
        with start(bundle) as engine:
            engine.prefix_cache.rewind = 0
            replies.append({text: collect(engine.chat(temperature=0).send(text, max_tokens=8))[1] for text in order})
    assert replies[0] == replies[1]
    assert len(set(replies[0].values())) > 2
