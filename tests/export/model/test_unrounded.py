"""Products with integer weights that escape the CPU's rounding of their input."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from mobilize.export.bundle import verification
from mobilize.export.fidelity import compare
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph
from mobilize.export.litert.matrix import Matrix
from mobilize.export.litert.unrounded import as_on_a_gpu
from mobilize.export.weights.rounding import round_rows
from mobilize.progress import SILENT
from tests.support.checkpoints import tiny_checkpoint


def run(content, x):
    return Interpreter(model_content=content).get_signature_runner()(x=x)["y"]


@pytest.mark.parametrize("shift", [0, 5, -5])
@pytest.mark.parametrize("format", ["int8", "int4", "int4-row"])
@pytest.mark.parametrize("flat", [False, True], ids=["as mobilize writes it", "flat, with a bias"])
def test_a_changed_file_multiplies_the_input_as_it_is(tmp_path, format, shift, flat):
    random, model = np.random.default_rng(0), ModelFile()
    packed = round_rows(random.normal(size=(64, 256)).astype(np.float32), format, "head")
    matrix, g = Matrix("head", 64, 256, format, lambda: iter([packed])), Graph(model, "product")
    x, bias = g.input("x", (1, 256, 256)), random.normal(size=64) * flat
    inputs, options = [x, g.matrix(matrix), g.constant(bias)], schema.FullyConnectedOptionsT()
    y = g.op("FULLY_CONNECTED", inputs, (256, 64), options, version=5) if flat else g.fully_connected(x, matrix)
    g.publish({"y": y})
    with (path := tmp_path / "product.tflite").open("wb") as file:
        model.write(file, lambda _: None)
    plain = path.read_bytes()
    changed = b"".join(as_on_a_gpu(memoryview(plain)))

    weights = run(plain, np.eye(256, dtype=np.float32)[None]) - bias  # 0 and 1 are rounded to themselves
    values = random.normal(shift, size=x.shape).astype(np.float32)
    errors = [np.abs(run(content, values) - (values @ weights + bias)).mean() for content in (plain, changed)]
    assert errors[1] < errors[0] / 50


def test_export_and_eval_measure_a_gpu_bundle_without_the_cpus_rounding(tmp_path, monkeypatch):
    model = tiny_checkpoint(tmp_path / "model")
    chunks = np.random.default_rng(0).integers(10, 200, (2, 64)).tolist()

    def klds(name):
        done = export(model, output=tmp_path / name, backend="gpu", activations="fp32", calibrate=False, ctx=512)
        (fidelity,) = compare.compare([read_bundle(done.path)], model, chunks, SILENT)
        return np.array([done.weights_check.kld, fidelity.kld_mean.value])

    unrounded = klds("gpu.litertlm")
    for module in (compare, verification):
        monkeypatch.setattr(module, "runs_unrounded", lambda _: False)
    assert (unrounded < 0.8 * klds("cpu.litertlm")).all()
