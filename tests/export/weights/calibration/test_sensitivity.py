"""The KLD that each matrix is predicted to add, against what noise on its weights really adds."""

from copy import deepcopy

import pytest
import torch

from mobilize.export.weights.basis import Rotation
from mobilize.export.weights.calibration.sensitivity import INT4_NOISE, measure
from mobilize.progress import SILENT
from tests.export.weights.calibration.helpers import edited_weights, original
from tests.support.checkpoints import tiny_checkpoint
from tests.support.originals import transformers_model


@pytest.mark.parametrize("embedding", [1, 0.03], ids=["even", "first block's output dwarfs its input"])
@torch.no_grad()
def test_every_matrix_costs_about_what_noise_on_it_does(tmp_path, embedding):
    with edited_weights(tiny_checkpoint(tmp_path, dtype="F32", tie_word_embeddings=False)) as weights:
        weights["model.embed_tokens.weight"] *= embedding
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(384, (12, 64), generator=generator)
    model = transformers_model(tmp_path)
    expected = model(tokens).logits.log_softmax(-1)

    def kld(name):
        noisy = deepcopy(model)
        weight = noisy.get_parameter(name)
        spread = (INT4_NOISE * weight.square().mean(1, keepdim=True)).sqrt()
        weight += spread * torch.randn(weight.shape, generator=generator)
        return float((expected.exp() * (expected - noisy(tokens).logits.log_softmax(-1)))[:, 1:].sum(-1).mean())

    ratios = {
        name: cost / kld(name) for name, cost in measure(original(tmp_path), tokens, Rotation(1), 0, SILENT).items()
    }
    assert len(ratios) == 14
    # Predictions are lower by what error feedback removes. That is most for values: attention adds up the error that
    # all tokens share, which is the first that feedback cancels.
    assert all((0.05 if "v_proj" in name else 0.3) < ratio < 1.2 for name, ratio in ratios.items()), ratios
