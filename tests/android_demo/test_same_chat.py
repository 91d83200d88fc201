"""Python's chat and the Android library's, on the cases of chats.json."""

import json
import threading
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from mobilize import BadInputError, CheckFailedError
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import ContextFullError, Engine
from tests.android_demo.bundles import foreign
from tests.support import tokenizers
from tests.support.call_formats import FAMILIES, checkpoint_with
from tests.support.checkpoints import tiny_checkpoint, tiny_minicpm5
from tests.support.puppet import SLOTS, puppet_bundle

CASES = json.loads(Path(__file__).with_name("chats.json").read_text("utf-8"))["cases"]
# Like SmolLM3's, this template's thinking switch also changes the system header.
HEADER = "<|im_start|>system\n{{ '/think' if enable_thinking else '/no_think' }}<|im_end|>\n" + tokenizers.CHATML
NO_SYSTEM = tokenizers.CHATML.replace("in messages", "in messages if message.role != 'system'")
CHECKPOINTS = {
    "plain": tiny_checkpoint,
    "unsure": tiny_checkpoint,
    "foreign": tiny_checkpoint,
    "spaced": lambda folder: tiny_checkpoint(folder, tokenizer=tokenizers.spaced()),
    "header": lambda folder: checkpoint_with(folder, HEADER),
    "thinker": lambda folder: tiny_minicpm5(folder, "2B/chat_template.jinja"),
    "no system": lambda folder: tiny_checkpoint(folder, NO_SYSTEM),
    **{name: family.checkpoint for name, family in FAMILIES.items()},
}
ERRORS = {ContextFullError: "CONTEXT_FULL", CheckFailedError: "BAD_REPLY", BadInputError: "BAD_INPUT"}
COUNTS = ("prompt_tokens", "reused_tokens", "reply_tokens", "thought_tokens", "early_tokens", "dropped_messages")


@pytest.fixture(scope="module")
def puppets(desktop, tmp_path_factory):
    """A puppet for each model. It writes a step's reply only if it is fed exactly that step's tokens."""
    for model in {case["model"] for case in CASES}:
        folder = CHECKPOINTS[model](tmp_path_factory.mktemp("puppet"))
        tokenizer, (chat,) = AutoTokenizer.from_pretrained(folder), read_chat_format(folder, None, False, SLOTS)
        steps = [step for case in CASES if case["model"] == model for step in case["steps"] if "fed" in step]
        scripts = [
            [*map(int, step["fed"].split()), *tokenizer.encode(text, add_special_tokens=False)]
            for step in steps
            for text in step["writes"]
        ]
        made = puppet_bundle(folder / "puppet.litertlm", chat, *scripts, unsure=model == "unsure")
        pack = partial(foreign, jinja_prompt_template=tokenizers.CHATML) if model == "foreign" else Path.rename
        pack(made, desktop.bundles / f"{model}.litertlm")
    return desktop.bundles


@pytest.fixture(scope="module")
def in_the_library(desktop, puppets):
    (desktop.folder / "cases.json").write_text(json.dumps(CASES))
    desktop.check("CasesTest.playsEachCase", {"CASES": str(desktop.folder / "cases.json")})
    return json.loads((desktop.folder / "CasesTest/played.json").read_text("utf-8"))


def in_python(case, puppets):
    """What CasesTest.java writes down for a case."""
    played = []
    with Engine(puppets / f"{case['model']}.litertlm", context=case.get("context", SLOTS)) as engine:
        for step in case["steps"]:
            chunks, cancel, more = [], threading.Event(), {}
            try:
                if "chat" in step:
                    for earlier in engine.chats.copy():
                        earlier.close()
                    chat = engine.chat(**step["chat"])
                for chunk in chat.send(step["send"], cancel=cancel, **step.get("options", {})):
                    chunks.append([chunk.kind, chunk.text, chunk.arguments])
                    if len(chunks) == step.get("cancel_after"):
                        cancel.set()
            except tuple(ERRORS) as error:
                more["error"] = next(name for kind, name in ERRORS.items() if isinstance(error, kind))
            if engine.chats and (usage := chat.usage):
                ending = usage.ending.upper().replace(" ", "_")
                more["usage"] = {"ending": ending, **{key: getattr(usage, key) for key in COUNTS}}
            played.append({"chunks": chunks, **more})
    return played


def merged(chunks):
    for kind, group in groupby(chunks, lambda chunk: chunk[0]):
        run = list(group)
        yield from run if kind == "tool_call" else [[kind, "".join(chunk[1] for chunk in run)]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_both_chats_feed_the_same_tokens_and_return_the_same_chunks(case, puppets, in_the_library):
    for step, *both in zip(case["steps"], in_python(case, puppets), in_the_library[case["name"]], strict=True):
        for played in both:
            assert repr(list(merged(played["chunks"]))) == repr(step["chunks"])
            assert played.get("error") == step.get("error")
            assert step.get("usage", {}).items() <= played.get("usage", {}).items()
            if "fed" in step:
                assert played["usage"]["prompt_tokens"] == len(step["fed"].split())
        if "cancel_after" not in step:  # how far the model gets before it stops is a race
            assert both[1] == both[0]
