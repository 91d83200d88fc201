"""The output head: its format, and the product that undoes the CPU's rounding of its input."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from mobilize.export import export
from mobilize.export.litert.flatbuffer import ModelFile
from mobilize.export.litert.graph import Graph
from mobilize.export.litert.matrix import Matrix
from mobilize.export.model.head import unrounded_product
from mobilize.export.weights.rounding import round_rows
from tests.export.weights.calibration.helpers import stored_matrices
from tests.support.checkpoints import tiny_checkpoint


@pytest.mark.parametrize(("tied", "kind"), [(False, "INT4"), (True, "INT8")])
def test_only_an_untied_embedding_takes_its_own_format(tmp_path, tied, kind):
    model = tiny_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    (quant := tmp_path / "table.toml").write_text('format = "int8"\nuntied_embedding = "INT4"')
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
