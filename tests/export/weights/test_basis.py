"""The change of basis that every integer recipe gets with no data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobilize.bundle.reader import read_bundle
from mobilize.export import evaluate, export
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.weights.basis import Basis
from tests.export.model.test_logits import MODELS
from tests.export.weights.calibration.helpers import edited_weights, with_outliers
from tests.support.checkpoints import tiny_checkpoint

FAST = {"ctx": 256, "verify": False, "calibrate": False}


def recipe(folder, text):
    (folder / "own.toml").write_text(text)
    return folder / "own.toml"


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([7, 40, 64, 384]), st.sampled_from([16, 128]))
def test_a_basis_changes_no_product(seed, columns, group):
    x, weights, logs = np.random.default_rng(seed).standard_normal((3, 5, columns), np.float32)
    basis = Basis(np.exp(logs[0]), group)
    moved = ((x * basis.scale).reshape(-1, len(basis.rotation)) @ basis.rotation).reshape(x.shape)
    np.testing.assert_allclose(moved @ basis.weights(weights.copy()).T, x @ weights.T, atol=2e-3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("format", "gain"), [("int8", 2.5), ("int4", 2)])
def test_outliers_cost_far_less_than_with_the_rotation_turned_off(tmp_path, format, gain, tied):
    model = with_outliers(tmp_path / "model", tie_word_embeddings=tied)
    texts = {"on": f'format = "{format}"', "off": f'format = "{format}"\nrotation = 0'}
    paths = [
        export(model, quant=recipe(tmp_path, t), output=tmp_path / f"{n}.litertlm", **FAST).path
        for n, t in texts.items()
    ]
    on, off = (r.fidelity.kld_mean.value for r in evaluate(*paths, reference=model, chunks=2, chunk_size=256).results)
    assert on < off / gain


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_float_matrix_that_shares_its_input_with_an_integer_one_is_rotated_too(tmp_path, backend):
    model = tiny_checkpoint(tmp_path / "model", **MODELS["no grouping, biases"])
    mixed = recipe(tmp_path, 'format = "fp32"\nrules = [{ tensors = "*.k_proj", format = "int8" }]')
    logits = [
        GraphRunner(read_bundle(export(model, quant=quant, output=tmp_path, backend=backend, **FAST).path)).decode(5)
        for quant in (mixed, "fp32")
    ]
    np.testing.assert_allclose(*logits, atol=0.05)


@pytest.mark.parametrize("factor", [0, 1e-18, 1e12])
def test_matrices_of_zeros_and_of_extreme_sizes_give_finite_scales(tmp_path, factor):
    with edited_weights(model := tiny_checkpoint(tmp_path / "model", dtype="F32")) as weights:
        for name in ("0.mlp.gate_proj", "0.mlp.up_proj", "1.self_attn.v_proj"):
            weights[f"model.layers.{name}.weight"] *= factor
        weights["model.layers.0.mlp.down_proj.weight"] /= max(factor, 1) ** 2
    assert np.isfinite(GraphRunner(read_bundle(export(model, output=tmp_path, **FAST).path)).decode(5)).all()
