"""A shared start is prefilled once. The actor answers only if its cache holds exactly the prompt."""

import re

import pytest
from transformers import AutoTokenizer

from mobilize.export import export
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import Engine
from tests.export.model.test_logits import MODELS
from tests.support import tokenizers
from tests.support.actor import CALLED, FIRST, OTHER_RULES, RESULTS, RULES, TOOLS, assistant, user
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import collect


def ask(engine, *messages, think=None, max_tokens=None, **options):
    """The answer, and how many tokens were prefilled for it."""
    with engine.chat(messages[:-1], **options) as chat:
        text = collect(chat.send(messages[-1], think=think, max_tokens=max_tokens))[1]
    return text, chat.usage.prompt_tokens - chat.usage.reused_tokens


def test_only_what_is_new_in_a_prompt_is_prefilled(start, actor):
    with start(actor) as engine:
        text, whole = ask(engine, RULES, "One?")
        assert (text, whole > 1200) == (FIRST, True)
        for messages, expected, most in (
            ([RULES, "One?", assistant(FIRST), "More?"], "Third.", 35),
            ([RULES, "Two?"], "Second.", 25),
            ([RULES, "Two?"], "Second.", 8),
            ([OTHER_RULES, "One?"], "Other.", whole * 0.65),
            (["One?"], FIRST, 35),
            ([RULES, "Two?"], "Second.", whole),
        ):
            text, prefilled = ask(engine, *messages)
            assert (text, prefilled <= most) == (expected, True), prefilled

        listed = ask(engine, "Weather?", tools=TOOLS)[1]
        with engine.chat(["Weather?", CALLED], tools=TOOLS) as chat:
            assert collect(chat.send(RESULTS))[1] == "Sun, then rain."
            assert chat.usage.reused_tokens > listed - 10


def test_a_chat_goes_on_after_a_thought_or_a_stop_without_a_second_prefill(start, actor):
    with start(actor) as engine:
        chat = engine.chat()
        list(chat.send("Think?", think=True))
        assert collect(chat.send("More?"))[1] == "After thought."
        assert chat.usage.reused_tokens > 10
        next(engine.chat([RULES]).send("One?"))
        text, prefilled = ask(engine, RULES, "Two?")
        assert (text, prefilled < 25) == ("Second.", True)


def test_a_reply_in_unusual_tokens_is_fed_again_as_a_new_chat_would_have_it(start, tiny_model, tmp_path):
    tokenizer, (chat,) = AutoTokenizer.from_pretrained(tiny_model), read_chat_format(tiny_model, None, False, SLOTS)

    def prompt(*messages):
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"]

    assert len(tokenizer("ab")["input_ids"]) == 1
    first = [*prompt(user("One?")), *tokenizer.convert_tokens_to_ids(["a", "b", "<|im_end|>"])]
    second = prompt(user("One?"), assistant("ab"), user("Two?")) + tokenizer("Right.<|im_end|>")["input_ids"]
    with start(puppet_bundle(tmp_path / "puppet.litertlm", chat, first, second)) as engine, engine.chat() as talk:
        assert [collect(talk.send(text))[1] for text in ("One?", "Two?")] == ["ab", "Right."]


def test_replies_with_and_without_a_constraint_share_a_start_and_not_the_constraint(actor):
    with Engine(actor) as engine:
        for _ in range(2):
            with engine.chat([RULES]) as chat:
                assert collect(chat.send("One?", regex=re.escape(FIRST)))[1] == FIRST
                assert collect(chat.send("More?"))[1] == "Third."
                assert chat.usage.reused_tokens > 1200


def test_a_short_start_is_not_worth_the_slow_clone_of_a_constrained_chat(talker):
    with Engine(talker(300)) as engine:
        list(engine.chat().send("7" * 50, regex="[a-z]+", max_tokens=4))
        assert [ask(engine, "7" * 50, max_tokens=4)[1] > 50 for _ in range(2)] == [True, False]


def test_chats_that_are_open_together_keep_their_own_prompts(actor):
    with Engine(actor) as engine, engine.chat([RULES]) as first, engine.chat([RULES]) as second:
        assert collect(first.send("One?"))[1] == FIRST
        assert collect(second.send("Two?"))[1] == "Second."
        assert ask(engine, OTHER_RULES, "One?")[0] == "Other."
        assert collect(first.send("More?"))[1] == "Third."


def test_a_seed_gives_the_same_text_whatever_came_before(talker):
    with Engine(talker(300)) as engine:
        seeded = [ask(engine, user("7" * 50), temperature=2, seed=1, max_tokens=12) for _ in range(2)]
        assert seeded[0] == seeded[1]
        assert len({ask(engine, user("7" * 50), temperature=2, max_tokens=12)[0] for _ in range(3)}) == 3


@pytest.mark.parametrize("rewind", [0, 128])
def test_past_the_bundles_limit_a_prompt_is_prefilled_from_its_start(actor, rewind):
    with Engine(actor) as engine:
        engine.prefix_cache.rewind, whole = rewind, ask(engine, RULES, "One?")[1]
        assert (ask(engine, RULES, "Two?")[1] < 25) == bool(rewind)
        assert ask(engine, OTHER_RULES, "One?")[1] > whole - 5
        with engine.chat([RULES]) as chat:
            list(chat.send("One?"))
            assert ask(engine, RULES, "Two?")[1] > whole - 5  # it could take the open chat's cache any distance ahead
            assert (collect(chat.send("More?"))[1], chat.usage.reused_tokens > whole) == ("Third.", True)
        with engine.chat([RULES]) as chat:
            next(chat.send("One?"))  # how far a stopped reply got is unknown
        assert ask(engine, RULES, "Two?")[1] > whole - 5


def test_a_model_with_a_window_is_never_rewound_too_far(tmp_path):
    folder = tiny_checkpoint(tmp_path, **MODELS["Mistral with a window"])
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(260))})
    prompts = ["7" * 900 + "1" * length for length in (600, 520, 1, 40)]
    with Engine(export(folder, output=tmp_path, ctx="2k", quant="fp32", verify=False).path) as engine:
        replies = [ask(engine, prompt, max_tokens=6) for prompt in prompts]
        engine.prefix_cache.rewind = 0
        assert [text for text, _ in replies] == [ask(engine, prompt, max_tokens=6)[0] for prompt in prompts]
    assert [prefilled > 900 for _, prefilled in replies] == [True, False, True, False]


def test_a_tokenizer_that_adds_a_space_reuses_and_counts_too(tmp_path):
    folder = tiny_checkpoint(tmp_path, tokenizer=tokenizers.spaced())
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(260))})
    rules = {"role": "system", "content": "Be brief and be kind. " * 8}
    with Engine(export(folder, output=tmp_path, ctx=512, quant="fp32", verify=False).path) as engine:
        fresh = ask(engine, rules, "And two?", max_tokens=12)
        assert ask(engine, rules, "Is it one?", max_tokens=12)[0] != fresh[0]
        text, prefilled = ask(engine, rules, "And two?", max_tokens=12)
        assert (text, prefilled < 30 < 120 < fresh[1]) == (fresh[0], True)
        with engine.chat(temperature=2, seed=3) as chat:
            list(chat.send("Hi", max_tokens=12))
            count = chat.token_count
            list(chat.send("More", max_tokens=1))
            assert chat.usage.reused_tokens == count
