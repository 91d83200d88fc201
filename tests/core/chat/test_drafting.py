"""A bundle with a drafter, in the runtime. It must write what the plain bundle writes, and no more."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from mobilize.bundle.reader import read_bundle
from mobilize.chat.prefix_cache import LONG_START, PrefixCache
from mobilize.device import bench, load
from mobilize.device.benchmarking.run import plan_cases
from mobilize.device.benchmarking.settings import BenchSettings
from mobilize.device.results.report.tables import facts
from mobilize.export import export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import ContextFullError, Engine
from tests.conftest import SMOL
from tests.export.weights.calibration.helpers import edited_weights
from tests.server.conftest import client_of
from tests.support import training as known
from tests.support.actor import assistant, user
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.notes import Notes
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import AppChat, collect
from tests.support.ties import NEAR_TIE, as_written, worst_choice

PASSAGE = "The harbour lights came on one by one, and the ferry, late as ever, slid past the breakwater."
REPEAT = f"Repeat this text exactly: {PASSAGE}"


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    return export(SMOL, output=tmp_path_factory.mktemp("drafted"), ctx="1k", draft="lookup", verify=False).path


@pytest.fixture(scope="module")
def engine(drafted):
    with Engine(drafted) as engine:
        yield engine


def reply(engine, *messages, draft=True, temperature=0, seed=None, **options):
    """The chunks of a reply, and its usage."""
    with engine.chat(messages[:-1], temperature=temperature, seed=seed, draft=draft) as chat:
        return [chunk.text for chunk in chat.send(messages[-1], **options)], chat.usage


def test_each_turn_is_the_plain_bundles_greedy_text(start, drafted, smol_bundle):
    """The second reply repeats the first, so its guesses run up to a stop token."""
    runner, seen = GraphRunner(read_bundle(smol_bundle)), []
    with start(drafted) as engine, engine.chat(temperature=0) as chat:
        for message in (REPEAT, REPEAT, "Why is the sky blue?"):
            seen += engine.tokenize(chat.render(message))
            pieces = [chunk.text for chunk in chat.send(message, max_tokens=40)]
            written = engine.tokenize("".join(pieces) + "<|im_end|>" * (chat.usage.ending == "complete"))
            assert (chat.usage.prompt_tokens, chat.usage.reply_tokens) == (len(seen), len(written))
            assert worst_choice(runner, seen, written) < NEAR_TIE
            if message == REPEAT:
                assert ("".join(pieces), len(pieces) < len(written) / 2) == (PASSAGE, True)
            seen += written
    assert worst_choice(runner, seen[: -len(written)], written[:5] + written[6:9]) > 10 * NEAR_TIE


def test_a_text_is_judged_in_the_models_own_tokens(engine, smol_bundle):
    """The model writes two line breaks as one token, and the tokenizer splits them before a word."""
    runner, message = GraphRunner(read_bundle(smol_bundle)), "Give me numbered steps for making tea."
    with engine.chat(temperature=0) as chat:
        given = engine.tokenize(chat.render(message))
        text = "".join(chunk.text for chunk in chat.send(message, max_tokens=40))
    written, faulty = (as_written(runner, given, each, engine) for each in (text, f"{text[:20]}é{text[20:]}"))
    assert (engine.detokenize(written), len(written) <= 40, written != engine.tokenize(text)) == (text, True, True)
    assert worst_choice(runner, given, written) < NEAR_TIE < worst_choice(runner, given, faulty) / 10


def test_no_reply_has_more_tokens_than_were_asked_for(engine):
    tokens = engine.tokenize(PASSAGE)
    for limit in (1, 2, 3, 9, 13, len(tokens)):
        pieces, usage = reply(engine, REPEAT, max_tokens=limit)
        assert "".join(pieces) == engine.detokenize(tokens[:limit])
        assert (usage.ending, usage.reply_tokens) == ("max_tokens", limit)
    assert reply(engine, REPEAT, max_tokens=len(tokens) + 1)[1].ending == "complete"


@pytest.mark.parametrize("pieces", [0, 2])
def test_a_limit_holds_where_a_chunk_has_more_tokens_than_its_text_shows(tmp_path, pieces):
    """Alone, two line breaks are one token. And a model may write in `pieces` a word that has a token of its own."""
    folder = Path(snapshot_download(SMOL, allow_patterns=["*.json"]))
    tokenizer, (chat,) = AutoTokenizer.from_pretrained(folder), read_chat_format(folder, None, False, SLOTS)
    prompt = tokenizer.apply_chat_template([user(REPEAT)], add_generation_prompt=True)["input_ids"]
    parts = [f"Well.\n\nSo\n\nthen: {PASSAGE}", *[" harbour lights came on", "e"] * pieces, " by one, and the ferry."]
    written = [token for part in parts for token in tokenizer.encode(part)]
    script = [*prompt, *written, tokenizer.eos_token_id]
    with Engine(puppet_bundle(tmp_path / "puppet.litertlm", chat, script, draft=True)) as engine:
        for limit in range(1, len(written) + 3):
            chunks, usage = reply(engine, REPEAT, max_tokens=limit)
            right = {tokenizer.decode(written[:count]) for count in range(max(0, limit - pieces - 1), limit + 1)}
            assert "".join(chunks) in right
            assert pieces or limit == len(written) or "".join(chunks) == tokenizer.decode(written[:limit])
            assert usage.reply_tokens == min(limit, len(written) + 1)
            assert limit == len(written) + 1 or usage.ending == ("max_tokens", "complete")[limit > len(written)]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1.5, "seed": 5}, {"regex": r"The [a-z ,]+\."}, {"presence_penalty": 2}, {"draft": False}],
    ids=["sampled", "constrained", "penalized", "switched off"],
)
def test_a_request_that_the_drafter_would_change_goes_without_it(engine, smol_bundle, options):
    reply(engine, "Hi", max_tokens=2)  # the runtime has loaded the drafter
    with Engine(smol_bundle) as plain:
        assert reply(engine, REPEAT, max_tokens=20, **options)[0] == reply(plain, REPEAT, max_tokens=20, **options)[0]


def test_a_chat_goes_on_after_a_cancel_and_a_stop_text(engine):
    with engine.chat(temperature=0) as chat:
        assert collect(chat.send(REPEAT, stop="ferry"))[1] == PASSAGE.partition(" ferry")[0]
        next(chat.send("Write a long story."))
        assert "Paris" in collect(chat.send("What is the capital of France?", max_tokens=16))[1]


def test_a_long_shared_start_is_reused_and_a_short_one_is_drafted(engine):
    rules = {"role": "system", "content": f"You help people at a port. {PASSAGE} " * 9}
    replies = [reply(engine, rules, question, max_tokens=8) for question in ("Is it late?", "Hi", "Is it late?")]
    assert "".join(replies[0][0]) == "".join(replies[2][0])
    assert replies[2][1].reused_tokens > LONG_START
    for _ in range(2):
        pieces, usage = reply(engine, REPEAT)
        assert ("".join(pieces), len(pieces) < usage.reply_tokens / 2) == (PASSAGE, True)


def test_the_server_drafts_where_that_changes_nothing_and_counts_truly(drafted, engine, monkeypatch):
    tokens, seat, drafts = engine.tokenize(PASSAGE), PrefixCache.seat, []

    def recorded(*arguments):
        drafts.append((taken := seat(*arguments)).setup.drafts)
        return taken

    def ask(*texts, temperature=0, **options):
        messages = [(assistant if index % 2 else user)(text) for index, text in enumerate(texts or [REPEAT])]
        return client.chat.completions.create(model="m", messages=messages, temperature=temperature, **options)

    monkeypatch.setattr(PrefixCache, "seat", recorded)
    with client_of(load(drafted, "local"), name="m") as client:
        for limit, finish_reason in ((9, "length"), (len(tokens) + 1, "stop")):
            (choice,), usage = (answer := ask(max_tokens=limit)).choices, answer.usage
            assert (choice.message.content, choice.finish_reason) == (engine.detokenize(tokens[:limit]), finish_reason)
            assert (usage.completion_tokens, drafts.pop()) == (limit, True)
        again = ask(REPEAT, PASSAGE, REPEAT, max_tokens=4)  # the first step drafts all four
        assert (again.usage.prompt_tokens_details.cached_tokens, drafts.pop()) == (usage.total_tokens, True)
        assert (again.usage.completion_tokens, again.timings["decode_tps"]) == (4, None)
        for options in ({"temperature": 1}, {"frequency_penalty": 1}, {"response_format": {"type": "json_object"}}):
            assert (ask(max_tokens=2, **options).usage.completion_tokens, drafts.pop()) == (2, False)


def test_thoughts_and_tool_calls_are_the_same(trained_model, tmp_path):
    done = export(trained_model, output=tmp_path, ctx="1k", draft="lookup")
    assert (done.checks[-1].name, done.checks[-1].outcome) == ("drafter", "passed")
    with Engine(done.path) as engine:
        with engine.chat(temperature=0, think=True) as chat:
            assert collect(chat.send(known.QUESTION)) == (known.THOUGHT, known.ANSWER, [])
            assert collect(chat.send(known.FOLLOW_UP)) == (known.SECOND_THOUGHT, known.SECOND_ANSWER, [])
        with engine.chat(temperature=0, tools=[known.TOOL]) as chat:
            assert collect(chat.send(known.TOOL_QUESTION))[2] == [("weather", {"city": known.CITY})]
            assert collect(chat.send({"role": "tool", "content": "rain"}))[1] == known.TOOL_ANSWERS["rain"]


def test_the_last_token_of_a_reply_reaches_the_next_turn(tmp_path):
    """The runtime passes it to the graph as it would to one with no embedder. A random model shows any slip."""
    write_json(tiny_checkpoint(tmp_path) / "generation_config.json", {"suppress_tokens": list(range(130, 260))})
    replies = []
    for draft in (None, "lookup"):
        done = export(tmp_path, output=tmp_path / f"{draft}.litertlm", ctx=512, quant="fp32", draft=draft, verify=False)
        with Engine(done.path) as engine, AppChat(engine) as chat:
            replies.append([collect(chat.send(text, max_tokens=10))[1] for text in ("Hi", "And?", "More")])
    assert replies[0] == replies[1]


def looping_bundle(folder, **generation):
    """A random model that may write only three letters, and so soon repeats itself."""
    no_guess = AutoTokenizer.from_pretrained(tiny_checkpoint(folder, dtype="F32")).convert_tokens_to_ids("\xff")
    allowed = {*range(70, 73), no_guess}
    with edited_weights(folder) as weights:
        weights["lm_head.weight"][no_guess] = weights["lm_head.weight"][70]  # and so never ahead of it
    suppressed = [token for token in range(384) if token not in allowed]
    write_json(folder / "generation_config.json", {"suppress_tokens": suppressed} | generation)
    return export(folder, output=folder, ctx=300, quant="fp32", draft="lookup", verify=False).path


@pytest.mark.parametrize("context", [None, 201, 203])
def test_a_reply_ends_at_the_cap_with_the_same_text(tmp_path, context):
    replies = []
    with Engine(looping_bundle(tmp_path), context=context) as engine:
        for draft in (False, True):
            replies.append(pieces := [])
            with engine.chat(temperature=0, draft=draft) as chat, pytest.raises(ContextFullError):
                pieces += (chunk.text for chunk in chat.send("Hi"))
    assert "".join(replies[0]) == "".join(replies[1])
    assert len(replies[1]) < 0.8 * len(replies[0])


def test_a_reply_that_stops_at_once_leaves_nothing_for_the_next(tmp_path):
    """The runtime decodes a second token even after a stop token."""
    with Engine(looping_bundle(tmp_path, eos_token_id=[70, 71, 72])) as engine:
        usages = []
        for draft in (False, True):
            with engine.chat(temperature=0, draft=draft) as chat:
                assert [*chat.send("Hi"), *chat.send("More")] == []
                usages.append((chat.usage.ending, chat.usage.prompt_tokens, chat.usage.reply_tokens))
    assert usages[0] == usages[1]


@pytest.mark.parametrize("start", ["host", "local"], indirect=True)
def test_drafting_leaves_the_weight_cache_as_it_was_sealed(start, tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILIZE_CACHE", str(tmp_path / "cache"))
    bundle, seen = looping_bundle(tmp_path / "model"), []
    for _ in range(2):
        with start(bundle) as engine:
            reply(engine, "Hi", max_tokens=4)
        seen.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*.xnnpack_cache*")})
    assert seen[0] == seen[1] != {}


def test_bench_times_real_prompts_with_and_without_the_drafter(drafted):
    (result,) = bench(drafted, "local", prompts=[32], decode=24, repeats=1, draft_prompts=1)
    assert (len(result.runs[0].token_times_s), result.runs[0].decode_tokens) == (24, 24)  # one token at a time
    copy, chat = result.drafting.prompts
    assert (copy.kind, chat.kind, chat.copied < 0.1) == ("copy", "chat", True)
    assert [speed.kind for speed in result.drafting.speeds] == [each.kind for each in (copy, chat) if not each.loops]
    assert any(label.startswith("Drafter") for label, _ in facts(result))


def test_a_note_says_that_the_app_does_not_time_the_drafter(tmp_path):
    bundle, notes = looping_bundle(tmp_path), Notes()
    plan_cases([bundle], BenchSettings(), notes)
    assert notes == []
    plan_cases([bundle], BenchSettings(), notes, in_app=True)
    assert "the app doesn't time a drafter" in notes[0]


def test_a_reply_that_loops_never_passes_for_speed(tmp_path):
    (result,) = bench(looping_bundle(tmp_path), "local", prompts=[32], decode=8, repeats=1, draft_prompts=1)
    assert [each.loops for each in result.drafting.prompts] == [True]  # the other prompt doesn't fit
    assert result.drafting.speeds == []
    assert any("leave out 2 of 2 prompts" in warning for warning in result.warnings)
