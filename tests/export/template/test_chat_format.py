"""Stop tokens, the sampler and plain completion, as the real runtime then behaves."""

import json

import pytest
from litert_lm_builder.runtime.proto import llm_metadata_pb2
from transformers import AutoTokenizer

from mobilize import BadInputError
from mobilize.export import export
from mobilize.export.template.chat_format import MAX_TOP_K, read_chat_format
from mobilize.runtime import Engine
from tests.support import tokenizers
from tests.support.checkpoints import tiny_checkpoint, tiny_minicpm5, write_json
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import collect


def chat_format(folder):
    return next(read_chat_format(folder, None, False, SLOTS))


def metadata(folder):
    return llm_metadata_pb2.LlmMetadata.FromString(chat_format(folder).metadata)


@pytest.mark.parametrize("generation", [{"eos_token_id": 1}, None], ids=["eos is </s>", "no generation_config.json"])
def test_a_reply_stops_at_the_end_of_its_turn_and_not_at_a_newline(tmp_path, generation):
    folder = tiny_checkpoint(tmp_path)
    if generation:
        write_json(folder / "generation_config.json", generation)
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nOne.\nTwo.\n\nThree.<|im_end|>\nToo far."
    script = AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    with Engine(puppet_bundle(folder / "puppet.litertlm", chat_format(folder), script)) as engine:
        assert engine.stop_tokens == [[1], [3]]
        assert collect(engine.chat().send("Hi"))[1] == "One.\nTwo.\n\nThree."


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, (1, 1, 1)),
        ({"temperature": 0.5}, (1, 1, 1)),
        ({"do_sample": True, "temperature": 0}, (1, 1, 1)),
        ({"do_sample": True, "temperature": 0.5}, (50, 1, 0.5)),
        ({"do_sample": True, "top_k": 20, "top_p": 0.75}, (20, 0.75, 1)),
        ({"do_sample": True, "top_p": 0}, (1, 1, 1)),
        ({"do_sample": True, "top_k": 0}, (MAX_TOP_K, 1, 1)),
    ],
)
def test_the_sampler_is_the_one_that_transformers_would_use(tmp_path, generation, expected):
    write_json(tiny_checkpoint(tmp_path) / "generation_config.json", generation)
    sampler = metadata(tmp_path).sampler_params
    assert (sampler.k, sampler.p, sampler.temperature) == expected


@pytest.mark.parametrize(
    ("generation", "note"),
    [
        ({"stop_strings": ["END"]}, "sets stop_strings"),
        ({"repetition_penalty": 0.9}, "takes none below 1"),
        ({"do_sample": True, "top_k": 0}, f"from the {MAX_TOP_K} likeliest"),
        ({"temperature": 0.6}, "replies are greedy"),
        ({"min_length": 0, "bad_words_ids": [], "repetition_penalty": 1.0, "temperature": 1.0}, None),
    ],
)
def test_a_generation_setting_that_the_bundle_does_not_follow_gets_a_note(tmp_path, generation, note):
    write_json(tiny_checkpoint(tmp_path) / "generation_config.json", generation)
    assert [note in found for found in chat_format(tmp_path).notes] == [True] * bool(note)


def test_with_a_temperature_and_no_top_k_an_app_that_sets_nothing_really_samples(tmp_path):
    import litert_lm

    bundle = export(tiny_minicpm5(tmp_path), output=tmp_path, ctx=256).path
    with litert_lm.Engine(str(bundle), cache_dir=":nocache") as engine:
        greedy, default = (
            str(engine.create_conversation(sampler_config=sampler).send_message("Hi", max_output_tokens=24))
            for sampler in (litert_lm.SamplerConfig(top_k=1), None)
        )
    assert default != greedy
    with Engine(bundle) as engine:
        replies = [collect(engine.chat(seed=seed).send("Hi", max_tokens=24))[1] for seed in (1, 2)]
    assert replies[0] != replies[1]


def test_minicpm5_gets_its_start_token_thought_channel_and_call_parser(tmp_path):
    found = metadata(tiny_minicpm5(tmp_path))
    assert list(found.start_token.token_ids.ids) == [0]
    assert [(c.channel_name, c.start, c.end) for c in found.channels] == [("thought", "<think>\n", "</think>")]
    assert found.llm_model_type.WhichOneof("model_type") == "minicpm5"
    assert (found.supports_thinking, found.supports_function_calling) == (True, True)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_checkpoint_without_a_template_completes_plain_text(tmp_path, adds_bos):
    folder = tiny_checkpoint(tmp_path, None, tokenizers.chatml(adds_bos))
    checks = {check.name: check.outcome for check in export(folder, output=tmp_path, ctx=256).checks}
    assert checks["first prompt"] == checks["two turns"] == "passed"
    script = AutoTokenizer.from_pretrained(folder)("Once, upon a time.</s>")["input_ids"]
    assert (script[0] == 0) == adds_bos
    with Engine(puppet_bundle(folder / "puppet.litertlm", chat_format(folder), script)) as engine:
        assert collect(engine.chat().send("Once,"))[1] == "upon a time."


def test_a_second_template_for_tools(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}" + tokenizers.CHATML)
    assert {check.outcome for check in export(folder, output=tmp_path).checks} == {"passed"}


@pytest.mark.parametrize("wrap", [lambda text: {"chat_template": text}, str], ids=["an object", "a string"])
def test_a_template_that_is_still_json_is_refused(tiny_model, wrap):
    template = json.dumps(wrap("{% for m in messages %}{{ m.content }}\n{% endfor %}"))
    with pytest.raises(BadInputError, match="is JSON, whose quotes and escapes"):
        next(read_chat_format(tiny_model, template, False, SLOTS))


def test_a_model_that_cannot_stop_thinking_gets_a_note(tmp_path):
    folder = tiny_checkpoint(tmp_path, tokenizers.CHATML + "{{ '<think>\\n' if add_generation_prompt }}")
    assert ["thinks in every reply" in note for note in chat_format(folder).notes] == [True]
