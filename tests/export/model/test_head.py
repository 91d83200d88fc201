"""The format of the output head."""

import pytest

from mobilize.export import export
from tests.export.weights.calibration.helpers import stored_matrices
from tests.support.checkpoints import tiny_checkpoint


@pytest.mark.parametrize(("tied", "kind"), [(False, "INT4"), (True, "INT8")])
def test_only_an_untied_embedding_takes_its_own_format(tmp_path, tied, kind):
    model = tiny_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    (quant := tmp_path / "table.toml").write_text('format = "int8"\nuntied_embedding = "INT4"')
    done = export(model, quant=quant, output=tmp_path, calibrate=False, ctx=512)
    assert stored_matrices(done.path)["model.embed_tokens.weight"][0] == kind
    assert done.weights_check.kld < 0.02
