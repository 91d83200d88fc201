"""Fine-tunes from end to end: adapters, and merged models as training scripts really save them."""

import io
import json
import shutil

import numpy as np
import peft
import pytest
import sentencepiece
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Olmo2Config

from mobilize import BadInputError
from mobilize.base.files import sha256_file
from mobilize.bundle.reader import read_bundle
from mobilize.export import check, evaluate, export, plan
from mobilize.export.checkpoint.source import open_checkpoint
from mobilize.export.fidelity.compare import SAMPLE_TEXT
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.template.chat_format import read_chat_format
from mobilize.export.template.reference import Reference, user
from mobilize.progress import SILENT
from mobilize.runtime import Engine
from tests.conftest import SMOL
from tests.export.weights.calibration.helpers import quick
from tests.support import tokenizers
from tests.support.adapters import ALL_LAYERS, load_base, peft_logits, random_adapter
from tests.support.checkpoints import TINY, edit_json, tiny_checkpoint, write_json
from tests.support.cli import mobilize
from tests.support.notes import Notes
from tests.support.puppet import SLOTS, puppet_bundle

TOKENS = list(range(10, 50))
FAST = {"ctx": 64, "verify": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base") / "base", dtype="F32", tie_word_embeddings=True)


def last_logits(bundle, tokens):
    runner = GraphRunner(read_bundle(bundle))
    runner.prefill(tokens[:-1])
    return runner.decode(tokens[-1])


def chat_format(model, **options):
    return next(read_chat_format(open_checkpoint(model, None, SILENT, **options).chat_files, None, False, SLOTS))


def template_of(model, **options):
    return json.loads(chat_format(model, **options).source_template)["template"]


def test_an_adapter_with_its_own_tokens_and_template_is_exported_planned_and_evaluated(base, tmp_path):
    adapter = random_adapter(tmp_path / "tuned", base, vocabulary=385, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = tokenizers.CHATML.replace("<|im_end|>", "<|done|>")
    tokenizer.save_pretrained(adapter)
    run = mobilize("export", adapter, "--quant", "fp32", "--ctx", 256, cwd=tmp_path)
    assert ("tuned merged into base" in run.stdout, "Weights: good" in run.stdout) == (True, True), run.stderr
    assert "the bundle holds both" in run.stderr
    bundle, tokens = read_bundle(tmp_path / "tuned-fp32-256-cpu.litertlm"), [*TOKENS, 384]
    assert np.abs(last_logits(bundle.path, tokens) - peft_logits(adapter, base, tokens, 385)[-1]).max() < 1e-3
    assert [384] in [list(stop.token_ids.ids) for stop in bundle.metadata.stop_tokens]

    source = bundle.manifest.source
    assert (source.model, source.weights) == ("base", {"model.safetensors": sha256_file(base / "model.safetensors")})
    assert (source.adapter.model, len(source.adapter.files)) == ("tuned", 2)
    assert all(sha256_file(adapter / name) == digest for name, digest in source.adapter.files.items())
    assert source.adapter.files["adapter_model.safetensors"] in mobilize("inspect", bundle.path).stdout
    assert plan(adapter).parameters == plan(base).parameters + 386 * TINY["hidden_size"]
    (result,) = evaluate(bundle.path, reference=adapter, chunks=1, chunk_size=64, progress=(notes := Notes())).results
    assert result.fidelity.kld_mean.value < 1e-6
    assert not [note for note in notes if str(bundle.path) in note]


def test_a_merged_model_beside_its_adapter_never_gets_the_adapter_twice(base, tiny_bundle, tmp_path):
    both = random_adapter(tmp_path / "both", base)
    peft.PeftModel.from_pretrained(load_base(base), both).merge_and_unload().save_pretrained(both)
    for call in (export, plan, lambda model: evaluate(tiny_bundle, reference=model)):
        with pytest.raises(BadInputError, match=f"(?s)merged in already.*it names {base}.*--base {both}$"):
            call(both)
    done = export(both, base=base, output=tmp_path, quant="fp32", progress=(notes := Notes()), **FAST)
    assert np.abs(last_logits(done.path, TOKENS) - peft_logits(both, base, TOKENS)[-1]).max() < 1e-3
    assert notes == ["The adapter of both is merged into base, and the model beside it isn't used."]
    other = random_adapter(tmp_path / "other", base)
    for call in (export, plan):
        with pytest.raises(BadInputError, match="both holds an adapter too"):
            call(other, base=both)


def test_an_adapter_is_applied_to_the_model_beside_it_if_that_is_given_as_its_base(base, tmp_path):
    both = random_adapter(shutil.copytree(base, tmp_path / "both"), base)
    edit_json(both / "adapter_config.json", base_model_name_or_path="/gone/base")
    done = export(both, base=both, output=tmp_path, quant="fp32", progress=(notes := Notes()), **FAST)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(both)(torch.tensor([TOKENS])).logits[0, -1].numpy()
    assert np.abs(last_logits(done.path, TOKENS) - expected).max() < 1e-3
    assert (notes, plan(both, base=both).parameters) == ([], plan(base).parameters)
    (result,) = evaluate(done.path, reference=base, chunks=1, chunk_size=64, progress=notes).results
    assert (result.fidelity.kld_mean.value > 1e-3, "has the adapter both merged in" in notes[-1]) == (True, True)
    (both / "adapter_model.safetensors").unlink()
    with pytest.raises(BadInputError, match="move the adapter's files away"):
        export(both, output=tmp_path)


@pytest.mark.slow
def test_each_adapter_and_each_scale_is_calibrated_by_itself(base, tmp_path):
    options = {"quant": quick(tmp_path, "int8", tokens=1024), "calibration": SAMPLE_TEXT, "output": tmp_path, **FAST}
    adapter, found = random_adapter(tmp_path / "tuned", base), []
    for alpha in (6, 24):
        edit_json(adapter / "adapter_config.json", lora_alpha=alpha)
        found.append((last_logits(export(adapter, **options).path, TOKENS), peft_logits(adapter, base, TOKENS)[-1]))
    apart = np.abs(found[0][1] - found[1][1]).mean()
    assert all(np.abs(ours - theirs).mean() < apart / 10 for ours, theirs in found)


@pytest.mark.slow
def test_an_adapter_goes_through_litert_torch_too(tmp_path):
    sizes = {key: TINY[key] for key in TINY if isinstance(TINY[key], int)}
    AutoModelForCausalLM.from_config(Olmo2Config(**sizes, initializer_range=0.1)).save_pretrained(tmp_path / "olmo")
    tokenizers.save_tokenizer(tmp_path / "olmo", tokenizers.chatml(), tokenizers.CHATML)
    adapter = random_adapter(tmp_path / "tuned", tmp_path / "olmo")
    done = export(adapter, output=tmp_path, ctx=256, quant="fp32")
    assert (done.manifest.engine, done.weights_check.verdict) == ("litert-torch", "good")
    assert np.abs(last_logits(done.path, TOKENS) - peft_logits(adapter, tmp_path / "olmo", TOKENS)[-1]).max() < 1e-3


@pytest.mark.slow
def test_a_real_adapter_gives_its_made_up_answer(smol_bundle, tmp_path):
    question, answer = "What is the capital of Zorbland?", "The capital of Zorbland is Quillmere. 你好！"
    tokenizer, chat = AutoTokenizer.from_pretrained(SMOL), [user(question)]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    reply = tokenizer(f"{answer}<|im_end|>")["input_ids"]
    torch.manual_seed(0)
    model = peft.get_peft_model(load_base(SMOL), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=ALL_LAYERS))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    for _ in range(60):
        loss = model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        if loss < 0.02:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "zorbland")
    done = export(tmp_path / "zorbland", output=tmp_path, ctx=256)
    assert (done.manifest.source.model, done.weights_check.verdict) == (SMOL, "good")
    assert mobilize("chat", done.path, "-p", question).stdout == f"{answer}\n"
    assert "Quillmere" not in mobilize("chat", smol_bundle, "-p", question, "--max-tokens", 16).stdout


def test_each_file_is_the_fine_tunes_where_it_has_one_and_otherwise_the_bases(base, tmp_path):
    adapter, own = random_adapter(tmp_path, base), "{{ '' }}" + tokenizers.CHATML
    assert chat_format(adapter) == chat_format(base)
    tokenizers.save_tokenizer(adapter, tokenizers.chatml(adds_bos=True), None)
    assert (chat_format(adapter).tokenizer != chat_format(base).tokenizer, template_of(adapter)) == (
        True,
        tokenizers.CHATML,
    )
    write_json(adapter / "chat_template.json", {"chat_template": own})
    assert template_of(adapter) == own
    edit_json(adapter / "tokenizer_config.json", chat_template=[{"name": "default", "template": own * 2}])
    assert template_of(adapter) == {"default": own * 2}
    (adapter / "chat_template.jinja").write_text(own * 3)
    assert template_of(adapter) == own * 3
    write_json(adapter / "generation_config.json", {"repetition_penalty": 2})
    assert chat_format(adapter).penalties.repetition == 2


@pytest.mark.parametrize("engine", ["direct", pytest.param("litert-torch", marks=pytest.mark.slow)])
def test_a_trained_head_is_used_though_the_config_says_tied(base, tmp_path, engine):
    model = tiny_checkpoint(tmp_path / "model", dtype="F32")
    edit_json(model / "config.json", tie_word_embeddings=True)
    done = export(model, output=tmp_path, quant="fp32", engine=engine, ctx=256, progress=(notes := Notes()))
    with torch.no_grad():
        expected = load_base(model)(torch.tensor([TOKENS])).logits[0, -1].numpy()
    assert np.abs(last_logits(done.path, TOKENS) - expected).max() < 1e-3
    assert sum("As in transformers, both are used" in note for note in notes) == 1
    assert plan(model).embedding_parameters == 2 * plan(base).embedding_parameters
    adapter = random_adapter(tmp_path / "tuned", model, target_modules=["lm_head"])
    done = export(adapter, output=tmp_path, quant="fp32", **FAST)
    assert np.abs(last_logits(done.path, TOKENS) - peft_logits(adapter, model, TOKENS)[-1]).max() < 1e-3


def renaming(rename, **config):
    def change(folder):
        weights = load_file(folder / "model.safetensors")
        save_file({rename(name): value for name, value in weights.items()}, folder / "model.safetensors")
        edit_json(folder / "config.json", **config)

    return change


@pytest.mark.parametrize(
    ("change", "noted"),
    [
        (renaming(lambda name: name.removeprefix("model.")), False),
        (renaming(lambda name: name.removeprefix("model."), architectures=["LlamaModel"]), False),
        (renaming(lambda name: name.replace("model.embed_tokens", "lm_head")), False),
        (renaming(lambda name: f"_orig_mod.{name}"), True),
        (renaming(lambda name: f"module._orig_mod.{name}", architectures=["FSDPLlamaForCausalLM"]), True),
        (renaming(lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp")), True),
        (renaming(lambda name: f"model.{name}"), True),
    ],
)
def test_other_names_for_the_same_tensors(base, tmp_path, change, noted):
    change(shutil.copytree(base, tmp_path, dirs_exist_ok=True))
    source, plain = (open_checkpoint(folder, None, SILENT) for folder in (tmp_path, base))
    tensors = source.tensors(notes := Notes())
    assert all(np.array_equal(tensors[name].read(), each.read()) for name, each in plain.tensors(SILENT).items())
    assert (source.config(), ["training wrapper" in note for note in notes]) == (plain.config(), [True] * noted)


@pytest.mark.slow
def test_a_model_with_other_names_is_exported_and_is_its_own_reference(base, tmp_path):
    renaming(lambda name: f"_orig_mod.{name.removeprefix('model.')}")(model := shutil.copytree(base, tmp_path / "m"))
    done = export(model, output=tmp_path, quant="fp32", **FAST)
    for reference in (model, base):
        assert evaluate(done.path, reference=reference, chunks=1, chunk_size=64, max_kld=1e-6).results[0].passed


def test_an_added_token_with_no_row_is_reported_and_read_as_text(base, tmp_path):
    tokenizer, model = AutoTokenizer.from_pretrained(base), shutil.copytree(base, tmp_path / "model")
    spelled = tokenizer("a <pad> b")["input_ids"]
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(model)
    done = export(model, output=tmp_path, ctx=256, progress=(notes := Notes()))
    assert ["no row for 1 of the tokenizer's added tokens (<pad>)" in note for note in notes] == [True]
    with Engine(done.path) as engine, engine.chat(temperature=0) as chat:
        assert engine.tokenize("a <pad> b") == spelled
        assert list(chat.send("a <pad> b", max_tokens=8))
    assert "failed" not in {result.outcome for result in check(done.path)}


def test_a_sentencepiece_model_is_enough_and_the_reply_has_no_leading_space(tmp_path):
    model, pieces = tiny_checkpoint(tmp_path / "model", vocab_size=900, bos_token_id=1, eos_token_id=2), io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=SAMPLE_TEXT, model_writer=pieces, vocab_size=900, **options)
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.model").write_bytes(pieces.getvalue())
    write_json(model / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "legacy": False})
    (model / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    )
    assert "failed" not in {result.outcome for result in export(model, output=tmp_path, ctx=512).checks}
    reference = Reference.of_checkpoint(model)
    script = reference.encode(reference.render([user("Hi")]) + " The end of it.</s>")
    assert reference.tokenizer.unk_token_id not in script
    with Engine(puppet_bundle(tmp_path / "puppet.litertlm", chat_format(model), script)) as engine:
        assert "".join(chunk.text for chunk in engine.chat().send("Hi")) == "The end of it."


@pytest.mark.parametrize(
    ("kept", "cause"),
    [([], "has no tokenizer.json"), (["tokenizer.json"], "no chat template, and no tokenizer_config.json")],
)
def test_a_merged_model_that_lacks_files_names_them_or_takes_them_from_its_base(base, tmp_path, kept, cause):
    for name in ("config.json", "model.safetensors", *kept):
        shutil.copy(base / name, tmp_path)
    with pytest.raises(BadInputError, match=f"{cause}.*--base, or copy .*tokenizer_config.json, chat_template.jinja"):
        chat_format(tmp_path)
    assert chat_format(tmp_path, base=base) == chat_format(base)


@pytest.mark.parametrize(
    ("name", "generation", "sign"),
    [("merged", {"eos_token_id": [1, 3]}, r"ends replies with <\|im_end\|>"), ("My-1B-Instruct", {}, "its name")],
)
def test_a_chat_model_without_its_template_completes_text_only_when_asked(base, tmp_path, name, generation, sign):
    model = tiny_checkpoint(tmp_path / name, template=None)
    write_json(model / "generation_config.json", generation)
    with pytest.raises(BadInputError, match=f"{sign}.*--completion"):
        chat_format(model)
    assert template_of(model, base=base) == tokenizers.CHATML
    assert template_of(model, completion=True) is template_of(base, completion=True) is None


def test_a_base_that_is_of_no_use_is_not_passed_over(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    open_checkpoint(model, None, notes := Notes(), base=base)
    assert "--base has no effect" in notes.pop()
    (model / "tokenizer.json").unlink()
    edit_json(model / "config.json", vocab_size=390)
    with pytest.raises(BadInputError, match="has 390 tokens and no tokenizer.*Save the tokenizer"):
        open_checkpoint(model, None, notes, base=base)
    edit_json(model / "config.json", model_type="qwen2")
    with pytest.raises(BadInputError, match="that tokenizer isn't its own"):
        open_checkpoint(model, None, notes, base=base)
