"""The bundles that the app's tests chat with. Java reads the scripts of the puppets from known.json."""

import json
import shutil

import litert_lm_builder as lm
from transformers import AutoTokenizer

from mobilize.base.files import sha256_file
from mobilize.bundle.reader import BACKENDS, read_bundle
from mobilize.caches.weights_size import cache_bytes
from mobilize.catalog import Entry, catalog_text
from mobilize.export import export
from mobilize.export.template.chat_format import read_chat_format
from mobilize.runtime import Engine
from tests.export.model.test_logits import MODELS
from tests.release.surface import GREET, GREETING, RELEASES
from tests.support.checkpoints import tiny_checkpoint, tiny_minicpm5, write_json
from tests.support.puppet import SLOTS, puppet_bundle
from tests.support.replies import collect

HARD_TEXT = 'é ñ 😊 你好 1234567 "a/b" \\'


def turn(message, answer, thought="", rounds=()):
    """`rounds` has, for each message of calls, its thought and its pairs of an expression and its result."""
    return {"message": message, "think": bool(thought), "thought": thought, "answer": answer, "rounds": rounds}


# A puppet goes on only while it is fed the very tokens that transformers would give it.
CHATS = {
    "emoji": [turn(f"Echo {HARD_TEXT}", f"👍🏽 {HARD_TEXT}"), turn("Again", "🇫🇷")],
    "switch": [turn("One?", "First.", "思考 🤔"), turn("Two?", "Second."), turn("Three?", "Third.", "Once\nmore.")],
    "tool": [
        turn(
            "Dinner was €184.50. With a 12% tip, what do the five of us pay each?",
            "Each of you pays **€41.33**, tip included. 🍝",
            "That rounds to 41.33.",
            [("Add 12% to the bill, then divide by five.", [("184.50 * 1.12 / 5", "41.328")])],
        ),
        turn("Thanks!", "You're welcome."),
    ],
    "two calls": [
        turn("Both?", "6 and 8.", "Done.", [("Two sums.", [("2 * 3", "6"), ("2 ^ 3", "8")])]),
        turn("And?", "No more."),
    ],
    "mistake": [turn("Half?", "0.5", rounds=[("", [("1/0", "Error: division by zero")]), ("", [("1/2", "0.5")])])],
    "silence": [turn("Hush", ""), turn("Hush", ""), turn("Now?", "Yes.")],
    "endless": [turn("Loop!", "Never reached.", rounds=[("", [("1+1", "2")])] * 6)],
}
# A product's own bot has no tools.
SYSTEM = f"@You are Bob's bakery.\n\n  <b>{HARD_TEXT}</b> 100%s"
BOT_CHAT = [turn("Who are you?", "The baker."), turn("Open today?", "Until six.", "A weekday.")]


def _scripts(tokenizer, turns, tools, system=None):
    messages = [{"role": "system", "content": system}] if system else []

    def script(think, thought, text, calls):
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False, "enable_thinking": think}
        written = [f'<function name="calculator"><param name="expression">{call}</param></function>' for call in calls]
        reply = f"{thought}\n</think>\n\n" * think + text + "\n".join(written) + "<|im_end|>"
        ids = tokenizer(tokenizer.apply_chat_template(messages, **options) + reply, add_special_tokens=False)
        functions = [{"name": "calculator", "arguments": {"expression": call}} for call in calls]
        calls = [{"type": "function", "function": function} for function in functions]
        messages.append({"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": calls})
        return ids["input_ids"]

    for each in turns:
        messages.append({"role": "user", "content": each["message"]})
        for thought, pairs in each["rounds"]:
            yield script(each["think"], thought, "", [expression for expression, _ in pairs])
            messages.extend({"role": "tool", "content": result} for _, result in pairs)
        yield script(each["think"], each["thought"], each["answer"], [])


def _puppet(folder, path, scripts):
    (chat,) = read_chat_format(folder, None, False, SLOTS)
    shutil.move(puppet_bundle(folder / "puppet.litertlm", chat, *scripts), path)


def _windowed(folder, path):
    """An LFM2 whose thoughts are random words, 200 on average. Its convolutions can't be rewound by more than 256."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_minicpm5(folder, "2B/chat_template.jinja", **MODELS["LFM2"]))
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    words = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).encode().strip().isalpha()][:200]
    others = sorted(set(range(json.loads((folder / "config.json").read_text())["vocab_size"])) - {stop, *words})
    sampler = {"do_sample": True, "temperature": 100, "top_k": 256, "top_p": 1}
    write_json(folder / "generation_config.json", {"eos_token_id": stop, "suppress_tokens": others, **sampler})
    export(folder, output=path, ctx="8k", rewind=256, verify=False)


def foreign(source, path, **fields):
    """As another tool would pack it: no manifest, no cap, and no word on backends. `fields` go in its metadata."""
    bundle, builder = read_bundle(source), lm.LitertLmFileBuilder()
    bundle.metadata.ClearField("max_num_tokens")
    bundle.metadata.MergeFrom(type(bundle.metadata)(**fields))
    parts = {"metadata.pb": bundle.metadata.SerializeToString(), "tokenizer.json": bundle.tokenizer().encode()}
    for name, content in (parts | {"graph.tflite": bundle.read(bundle.decoder)}).items():
        source.with_name(name).write_bytes(content)
    builder.add_llm_metadata(str(source.with_name("metadata.pb")))
    builder.add_hf_tokenizer(str(source.with_name("tokenizer.json")))
    builder.add_tflite_model(str(source.with_name("graph.tflite")), lm.TfLiteModelType.PREFILL_DECODE)
    with path.open("wb") as file:
        builder.build(file)


def write_bundles(folder, declaration):
    """`declaration` is the calculator's, as the app gives it."""
    tool = {"type": "function", "function": declaration}
    tokenizer = AutoTokenizer.from_pretrained(tiny_minicpm5(folder / "minicpm5", "2B/chat_template.jinja"))
    scripts = [script for turns in CHATS.values() for script in _scripts(tokenizer, turns, [tool])]
    scripts += _scripts(tokenizer, BOT_CHAT, None, SYSTEM)
    _puppet(folder / "minicpm5", folder / "puppet.litertlm", scripts)
    # It samples at random, so it keeps to its scripts only in a greedy app.
    generation = folder / "minicpm5/generation_config.json"
    write_json(generation, json.loads(generation.read_bytes()) | {"temperature": 10_000, "top_k": 256, "top_p": 1})
    _puppet(folder / "minicpm5", folder / "hot puppet.litertlm", scripts)
    _windowed(folder / "windowed", folder / "windowed.litertlm")

    # A model that never ends a reply, and writes no half characters.
    talker = tiny_checkpoint(folder / "talker", max_position_embeddings=32768)
    write_json(talker / "generation_config.json", {"suppress_tokens": list(range(260))})
    for name, cap, backend in (("talker", 32768, "cpu"), ("short", 256, "cpu"), ("gpu", 4400, "gpu")):
        export(talker, output=folder / f"{name}.litertlm", ctx=cap, backend=backend, verify=False)
    export(talker, output=folder / "wide.litertlm", ctx=256, quant="fp16", verify=False)
    larger = tiny_checkpoint(folder / "larger", hidden_size=128, intermediate_size=256)
    shutil.copy(talker / "generation_config.json", larger)
    export(larger, output=folder / "int4.litertlm", ctx=256, quant="int4", kv="int8", calibrate=False, verify=False)
    retuned = tiny_checkpoint(folder / "retuned/talker", seed=1, max_position_embeddings=32768)
    shutil.copy(talker / "generation_config.json", retuned)
    export(retuned, output=folder / "retuned.litertlm", ctx=256, verify=False)
    export(talker, output=folder / "guessing.litertlm", ctx=256, draft="lookup", verify=False)
    write_json(talker / "generation_config.json", {"suppress_tokens": list(range(260)), "repetition_penalty": 5})
    with Engine(export(talker, output=folder / "penalized.litertlm", ctx=256, verify=False).path) as e:
        penalized = {
            name: collect(e.chat(temperature=0).send("Hi", max_tokens=20, repetition_penalty=penalty))[1]
            for name, penalty in (("0", None), ("1", 1))
        }
    assert penalized["0"] != penalized["1"]
    shutil.copy(RELEASES[1] / "bundles/cpu-int8.litertlm", folder / "released.litertlm")
    shutil.copy(RELEASES[1] / "bundles/cpu-drafted.litertlm", folder / "released with a drafter.litertlm")
    foreign(folder / "gpu.litertlm", folder / "foreign.litertlm")
    foreign(folder / "short.litertlm", folder / "future.litertlm", min_runtime_version="0.100.0")

    peak = read_bundle(folder / "short.litertlm").manifest.predicted_peak_bytes
    sizes = {
        path.stem: {backend: cache_bytes(read_bundle(path), backend) for backend in BACKENDS}
        for path in folder.glob("*.litertlm")
    }
    known = {"chats": CHATS, "short_peak_bytes": peak, "cache_bytes": sizes, "penalized": penalized}
    listed = folder / "released with a drafter.litertlm"
    known |= {
        "calculator": json.dumps(declaration),
        "catalog": catalog_text([Entry.of(read_bundle(listed), sha256_file(listed))]),
    }
    (folder / "known.json").write_text(json.dumps(known | {"released": {"message": GREET, "answer": GREETING}}))
