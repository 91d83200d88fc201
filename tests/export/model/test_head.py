"""A head with a shortlist, and one whose input isn't rounded."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from mobilize.bundle.reader import read_bundle
from mobilize.errors import BadInputError
from mobilize.export import export, plan
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.litert.matrix import Matrix
from mobilize.export.model.head import unrounded_product
from mobilize.export.weights.rounding import round_rows
from tests.export.weights.calibration.helpers import edited_weights, stored_matrices
from tests.support.checkpoints import tiny_checkpoint

TOKENS, LENGTH = np.random.default_rng(0).integers(384, size=40), 24
FAST = {"ctx": 512, "verify": False, "kv": "f32"}


def recipe(folder, name, text):
    (path := folder / f"{name}.toml").write_text(f'format = "int8"\ncalibration_tokens = 1024\n{text}')
    return path


def logits_with(model, folder, length, **options):
    done = export(model, quant=recipe(folder, length, f"shortlist = {length}"), output=folder, **FAST | options)
    return np.array([*map(GraphRunner(read_bundle(done.path)).decode, TOKENS)])


@pytest.mark.parametrize(("tied", "calibrate"), [(False, False), (True, False), (False, True)])
def test_the_best_tokens_get_the_exact_heads_logits_and_the_rest_coarse_ones(tmp_path, tied, calibrate):
    model = tiny_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    exact, short = (logits_with(model, tmp_path, length, calibrate=calibrate) for length in (0, LENGTH))
    errors = np.take_along_axis(short - exact, (-short).argsort(), 1) / exact.std()
    best, rest = errors[:, : LENGTH // 2].std(), errors[:, 2 * LENGTH :].std()
    assert best < 0.015 < 0.05 < rest < 0.2


def test_what_every_row_shares_costs_the_coarse_copy_nothing(tmp_path):
    with edited_weights(model := tiny_checkpoint(tmp_path / "model", dtype="F32")) as weights:
        head = weights["lm_head.weight"]
        head += 8 * head.std() * np.random.default_rng(0).normal(size=head.shape[1]).astype(np.float32)
    exact, short = (logits_with(model, tmp_path, length) for length in (0, LENGTH))
    assert np.sqrt(np.square(short - exact).mean()) < 0.3 * exact.std(1).mean()  # as it stands, the copy gives 0.9


def test_a_gpu_bundle_has_no_coarse_copy_and_plan_counts_it_for_the_cpu(tiny_model, tmp_path):
    quant = recipe(tmp_path, "short", f"shortlist = {LENGTH}")
    for backend, has_copy in (("cpu", True), ("gpu", False)):
        done = export(tiny_model, quant=quant, output=tmp_path, backend=backend, ctx=512, verify=False)
        assert ("lm_head.coarse.weight" in stored_matrices(done.path)) == has_copy
        rows = {row.recipe: row for row in plan(tiny_model, quant=[quant, "int8"], ctx=[512], backend=backend).rows}
        assert rows["short"].bundle_bytes - rows["int8"].bundle_bytes == has_copy * 384 * (32 + 4)
        assert (rows["short"].head_bytes < 0.7 * rows["int8"].head_bytes) == has_copy


def test_a_shortlist_needs_an_int8_head(tiny_model, tmp_path):
    quant = recipe(tmp_path, "wide", 'shortlist = 8\nrules = [{ tensors = "lm_head", format = "fp16" }]')
    with pytest.raises(BadInputError, match="`shortlist`, which needs the head in int8"):
        export(tiny_model, quant=quant, output=tmp_path, **FAST)


@pytest.mark.parametrize(("tied", "kind"), [(False, "INT4"), (True, "INT8")])
def test_only_an_untied_embedding_takes_its_own_format(tmp_path, tied, kind):
    model = tiny_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    quant = recipe(tmp_path, "table", 'untied_embedding = "INT4"')
    done = export(model, quant=quant, output=tmp_path, calibrate=False, ctx=512)
    assert stored_matrices(done.path)["model.embed_tokens.weight"][0] == kind
    assert done.weights_check.kld < 0.02


@pytest.mark.parametrize("shift", [0, 5, -5])
def test_a_second_row_takes_up_what_the_cpu_rounds_away(tmp_path, shift):
    random, model = np.random.default_rng(0), ModelFile()
    packed = round_rows(random.normal(size=(64, 256)).astype(np.float32), "int8", "head")
    matrix, g = Matrix("head", 64, 256, "int8", lambda: iter([packed])), Graph(model, "both")
    x = g.input("x", (1, 3, 256))
    g.publish({"plain": g.fully_connected(x, matrix), "unrounded": unrounded_product(x, matrix)})
    with (tmp_path / "head.tflite").open("wb") as file:
        model.write(file, lambda _: None)
    values = random.normal(shift, size=x.shape).astype(np.float32)
    outputs = Interpreter(str(tmp_path / "head.tflite")).get_signature_runner()(x=values)
    errors = {name: (y - values @ (packed.data * packed.scales[:, None]).T).std() for name, y in outputs.items()}
    assert errors["unrounded"] < errors["plain"] / 50
