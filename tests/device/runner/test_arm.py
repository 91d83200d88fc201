"""Google's arm64 library under qemu: its logits against the host's, and the kernels that each format gets."""

import string
from itertools import product

import numpy as np
import pytest
from tokenizers import Tokenizer

from mobilize.base.files import sha256_file
from mobilize.bundle.reader import read_bundle
from mobilize.device.runner.library import SHA256
from mobilize.export import export
from mobilize.export.fidelity.guesses import Steps
from mobilize.export.fidelity.scores import score_token
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model import attention
from mobilize.export.model.positions import TILE
from tests.conftest import SMOL
from tests.export.weights.calibration.helpers import edited_weights
from tests.rig.arm.cores import CORES, ArmPhone, image_for
from tests.rig.image import RigUnavailableError
from tests.support import tokenizers
from tests.support.checkpoints import TINY, tiny_checkpoint
from tests.support.needs import unavailable

FAVOURED, REPLY_TOKENS = "ABCD", 24
TURN_TILES = 4
_random = np.random.default_rng(0)
PROMPT = "".join([*_random.choice([*string.ascii_uppercase, *string.digits], 600), *_random.choice([*FAVOURED], 148)])
# Integer formats round each activation to int8. One that falls the other way costs up to half of this tolerance.
TOLERANCES = {"int8": 0.05, "int4": 0.05, "int4-row": 0.05, "fp32": 0.0001}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its attention is sharp, so that a fault in one tile shows. It mostly writes `FAVOURED`, which can be guessed.

    Its vocabulary is no multiple of a kernel's width.
    """
    controls = [*map(tokenizers.control, ("<s>", "</s>", "<|im_start|>", "<|im_end|>"))]
    tokenizer = tokenizers.byte_level(controls, 1003, [])
    folder = tiny_checkpoint(tmp_path_factory.mktemp("arm") / "model", tokenizer=tokenizer, dtype="F32")
    with edited_weights(folder) as weights:
        for name in weights:
            weights[name] *= 3 if "q_proj" in name else 1
        head, favoured = weights["lm_head.weight"], [*map(tokenizer.token_to_id, FAVOURED)]
        head[favoured] = 10 * np.r_[head[favoured[:2]], -head[favoured[:2]]]
    return folder


def exported(model, folder, quant, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MAX_TURN_SCORES", TURN_TILES * TILE * TINY["num_attention_heads"])
        return export(model, output=folder, quant=quant, ctx="1k", calibrate=False, verify=False, **options).path


@pytest.fixture
def image(core, rig_image):
    try:
        return image_for(core)
    except RigUnavailableError as error:
        unavailable(str(error))


def on_host(bundle, prompt, reply):
    """The logits from which each token of the reply is chosen."""
    runner = GraphRunner(read_bundle(bundle))
    runner.prefill(prompt[:-1])
    return np.array([runner.decode(token) for token in (prompt[-1], *reply[:-1])])


def errors(actual, expected):
    """The root mean square for each position."""
    return np.sqrt(np.square(actual - expected).mean(1))


def ask(phone, bundle, message=PROMPT):
    """The prompt's tokens, the reply's text, and what each call of the sampler was given."""
    with phone.load(bundle) as engine:
        assert sha256_file(phone.phone.path(phone.runner.library)) == SHA256["arm64-v8a"]
        engine.prefix_cache.rewind = 0  # or a token of the prompt would be sampled too
        chat = engine.chat(temperature=0)
        prompt = engine.start_ids + engine.tokenize(chat.render(message))
        text = "".join(chunk.text for chunk in chat.send(message, max_tokens=REPLY_TOKENS))
    # Attention's loop runs, and the reply crosses the edge of a tile.
    assert TURN_TILES < len(prompt) // TILE < (len(prompt) + REPLY_TOKENS) // TILE
    return prompt, text, phone.logits(len(on_host(bundle, prompt[:1], [0])[0]))


def check_logits(bundle, prompt, text, logits, tolerance):
    reply = logits.argmax(1).tolist()
    assert len(reply) == REPLY_TOKENS
    assert Tokenizer.from_str(read_bundle(bundle).tokenizer()).decode(reply) == text
    assert errors(logits, on_host(bundle, prompt, reply)).max() < tolerance
    # The check would notice a wrong tile, wherever it is.
    for start in range(0, len(prompt) - TILE, TILE):
        damaged = prompt[:start] + [prompt[start + 10]] * TILE + prompt[start + TILE :]
        assert errors(logits, on_host(bundle, damaged, reply)).max() > 4 * tolerance


def expected_kernels(core, quant):
    """docs/performance.md has this table."""
    neon = {"Armv8.0": set(), "dotprod": {"dotprod"}}.get(core, {"dotprod", "i8mm"})
    floats = {"SME": {"SME floats"}, "SME2": {"SME floats", "SME2"}}.get(core, set())
    if quant == "fp32":
        return floats
    return floats | ({"SME integers"} if floats and quant != "int4" else neon)


@pytest.mark.parametrize(
    ("core", "quant"),
    [
        pytest.param(*case, marks=[] if case == ("dotprod", "int4-row") else pytest.mark.slow)
        for case in product(CORES, TOLERANCES)
    ],
)
def test_the_logits_and_the_kernels(model, image, rig, tmp_path, core, quant):
    bundle, phone = exported(model, tmp_path, quant), ArmPhone(rig, core, image)
    prompt, text, logits = ask(phone, bundle)
    check_logits(bundle, prompt, text, np.array(logits), TOLERANCES[quant])
    assert phone.kernels() == expected_kernels(core, quant)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["int8", "int4-row", "fp32"])
@pytest.mark.parametrize("core", ["Armv8.0", "dotprod", "i8mm", "SME", "SME2"])
def test_guesses_change_only_the_last_bits_of_logits(model, image, rig, tmp_path, core, quant):
    """Arm's kernels for one row of a product round otherwise than those for several."""
    bundles = [exported(model, tmp_path / f"{draft}.litertlm", quant, draft=draft) for draft in ("none", "lookup")]
    message = PROMPT[:600] + "".join(np.random.default_rng(0).choice([*FAVOURED], 148))  # hits side branches in each
    answers = [ask(ArmPhone(rig, core, image), each, message) for each in bundles]
    (prompt, text, plain), (_, guessed_text, guessed) = answers
    assert guessed_text == text
    *others, worst = sorted(errors(np.array(guessed), np.array(plain)))
    assert max(others) < 1e-5
    assert worst < (1e-5 if quant == "fp32" else 0.01)  # a last bit can tip the rounding of an activation to int8

    (steps := Steps(GraphRunner(read_bundle(bundles[1])))).write(prompt, (), REPLY_TOKENS)
    assert (len(set(steps.sizes)) > 3, steps.displaced > 0) == (True, True)


@pytest.fixture(scope="module")
def real_bundles(tmp_path_factory):
    """One that doesn't guess, and one that does."""
    folder = tmp_path_factory.mktemp("real")
    return [
        export(SMOL, output=folder / f"{draft}.litertlm", ctx=256, draft=draft, verify=False).path
        for draft in ("none", "lookup")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("core", ["dotprod", "i8mm"])
def test_a_real_models_guesses_move_its_logits_less_than_int8_does(real_bundles, image, rig, core):
    """A last bit can tip the rounding of an activation to int8, and a real model has many of them."""
    question = "Fix the spelling: The ferry to the island was late agian, so we waited in the small cafe by the pier."
    sides = []
    for bundle in real_bundles:
        with (phone := ArmPhone(rig, core, image)).load(bundle) as engine:
            engine.prefix_cache.rewind = 0
            text = "".join(chunk.text for chunk in engine.chat(temperature=0).send(question, max_tokens=REPLY_TOKENS))
        sides.append((text, phone.logits(49152)))
    (text, plain), (guessed_text, guessed) = sides
    klds = [score_token(*pair, 0).kld for pair in zip(plain, guessed, strict=True)]
    assert guessed_text == text
    assert "The ferry to the island was late" in text  # which lookup guesses
    assert np.mean(klds) < 0.003
