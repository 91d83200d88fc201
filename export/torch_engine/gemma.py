"""How litert-torch 0.10.0 exports the decoder of Gemma 3n and Gemma 4, which gives each layer an embedding of its own.

LiteRT-LM looks both kinds of embedding up in graphs of their own, so that those tables stay on disk. litert-torch's
modules for this accept only the whole model with its towers, and leave out the cap on the logits. The modules here call
the decoder's class as transformers does. Only litert-torch's child process imports this module.
"""

from statistics import NormalDist
from typing import Any

import torch
from litert_torch.generative.export_hf.model_ext import exportables
from litert_torch.generative.export_hf.model_ext.gemma3n import patch as gemma3n
from litert_torch.generative.export_hf.model_ext.gemma4 import exportable_module as gemma4
from torch import Tensor


def apply() -> None:
    exportables.get_prefill_decode_exportables = lambda *_: (_Prefill, _Decode)
    exportables.get_additional_exportables = lambda _: {"per_layer_embedder": _PerLayerEmbedder}
    gemma3n.Gemma3nTextMLP._gaussian_topk = _gaussian_topk


def _run(step: Any, embeddings: Tensor, per_layer: Tensor, positions: Tensor, cache: Any, mask: Tensor) -> Any:
    inputs = step.adapt_inputs(None, embeddings, per_layer, positions, cache, mask)
    return step.model(**inputs, **step.attention_kwargs())


class _Prefill(gemma4.LiteRTExportableModuleForDecoderOnlyLMPrefillExternalEmbedder):  # type: ignore[misc]
    def forward(
        self, embeddings: Tensor, per_layer_embeddings: Tensor, input_pos: Tensor, kv_cache: Any, mask: Tensor
    ) -> dict[str, Any]:
        return {"kv_cache": _run(self, embeddings, per_layer_embeddings, input_pos, kv_cache, mask).past_key_values}


class _Decode(gemma4.LiteRTExportableModuleForDecoderOnlyLMGenerateExternalEmbedder):  # type: ignore[misc]
    def forward(
        self, embeddings: Tensor, per_layer_embeddings: Tensor, input_pos: Tensor, kv_cache: Any, mask: Tensor
    ) -> dict[str, Any]:
        output = _run(self, embeddings, per_layer_embeddings, input_pos, kv_cache, mask)
        return {"kv_cache": output.past_key_values, "logits": output.logits}


class _PerLayerEmbedder(gemma4.LiteRTExportableModuleForPerLayerEmbedder):  # type: ignore[misc]
    def forward(self, token_ids: Tensor) -> dict[str, Tensor]:
        """Look up each layer's embedding. As in transformers, image and audio tokens, which have none, get row 0."""
        config = self.model.config
        known = (token_ids >= 0) & (token_ids < config.vocab_size_per_layer_input)
        rows = self.model.model.embed_tokens_per_layer(token_ids * known)
        return {"embeddings": rows.reshape(*token_ids.shape, config.num_hidden_layers, -1)}


def _gaussian_topk(mlp: Any, inputs: Tensor) -> Tensor:
    """Keep the largest activations. litert-torch has the threshold in a buffer that transformers loads as garbage."""
    margin = inputs.std(-1, keepdim=True, unbiased=False) * NormalDist().inv_cdf(mlp.activation_sparsity)
    return torch.relu(inputs - inputs.mean(-1, keepdim=True) - margin)
