"""A DSpark drafter in torch, to compare the graph with, and to train. Its config is in OpenBMB's layout."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from tests.support.drafters import random_weights


@dataclass
class TorchDSpark:
    config: dict
    weights: dict  # by the checkpoint's names, with `embed_tokens` and `lm_head`

    def states(self, model, ids):
        """The taps of each token, and the model's last state."""
        states = model.model(ids[None], output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([states[layer + 1][0] for layer in self.config["target_layer_ids"]], -1), states[-1][0]

    def rows(self, ids, taps, anchors):
        """[anchors, guesses, hidden]: the rows that guess the tokens after each of the positions in `anchors`."""
        config, size = self.config, self.config["block_size"]
        block = torch.full((len(anchors), size), config["mask_token_id"])
        block[:, 0] = ids[anchors]
        x = self.weights["embed_tokens.weight"][block.flatten()]
        context = self._norm(self._linear(taps, "fc"), "hidden_norm")
        starts = anchors.repeat_interleave(size)
        owners = torch.arange(len(x)) // size
        now = starts + torch.arange(len(x)) % size
        every = torch.cat([torch.arange(len(taps)), now])
        seen = torch.cat([torch.arange(len(taps)) < starts[:, None], owners == owners[:, None]], 1)
        for index in range(config["num_hidden_layers"]):
            layer, mask = f"layers.{index}", seen
            if config.get("layer_types") and config["layer_types"][index] == "sliding_attention":
                ages = now[:, None] - every
                mask = seen & (ages < config["sliding_window"])
                mask &= (ages >= 0) | config.get("sliding_window_non_causal", False)
            h = self._norm(x, f"{layer}.input_layernorm")
            both = torch.cat([context, h])
            q = self._rope(self._norm(self._heads(h, f"{layer}.self_attn.q_proj"), f"{layer}.self_attn.q_norm"), now)
            k = self._norm(self._heads(both, f"{layer}.self_attn.k_proj"), f"{layer}.self_attn.k_norm")
            v = self._heads(both, f"{layer}.self_attn.v_proj")
            y = functional.scaled_dot_product_attention(q, self._rope(k, every), v, mask, enable_gqa=True)
            x = x + self._linear(y[0].transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")
            h = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(h, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")
        return self._norm(x, "norm").view(len(anchors), size, -1)[
            :, 0 if config.get("sample_from_anchor", True) else 1 :
        ]

    def logits(self, rows, previous):
        embedded = self.weights["markov_head.markov_w1.weight"][previous]
        return self._linear(rows, "lm_head") + self._linear(embedded, "markov_head.markov_w2")

    def confidence(self, rows, previous):
        """The log of the odds that each row's guess is right."""
        if self.config["confidence_head_with_markov"]:
            rows = torch.cat([rows, self.weights["markov_head.markov_w1.weight"][previous]], -1)
        return self._linear(rows, "confidence_head.proj")[..., 0]

    def _linear(self, x, name):
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _heads(self, x, name):
        return self._linear(x, name).view(1, len(x), -1, self.config["head_dim"]).transpose(1, 2)

    def _norm(self, x, name):
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def _rope(self, x, positions):
        pairs = x.shape[-1] // 2
        angles = positions[:, None] * self.config["rope_parameters"]["rope_theta"] ** (-torch.arange(pairs) / pairs)
        halves = self.config.get("rope_is_neox_style", True)
        real, imaginary = x.chunk(2, -1) if halves else (x[..., 0::2], x[..., 1::2])
        turned = torch.complex(real, imaginary) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1) if halves else torch.view_as_real(turned).flatten(-2)


def beside(model, config, weights):
    """The drafter with these numpy weights, and with the model's embedding and head unless it has its own."""
    tables = {"embed_tokens.weight": model.get_input_embeddings(), "lm_head.weight": model.get_output_embeddings()}
    shared = {name: module.weight.detach() for name, module in tables.items()}
    return TorchDSpark(config, shared | {name: torch.tensor(values) for name, values in weights.items()})


def train(model, config, texts, steps, anchors=32, rate=2e-3):
    """Fit a drafter to the model's own chances, and return its weights. A text is its ids and its reply's start."""
    torch.manual_seed(0)
    weights = random_weights(config)
    weights["markov_head.markov_w1.weight"] *= 0.1
    drafter = beside(model, config, weights)
    learned = [drafter.weights[name].requires_grad_() for name in weights]
    optimizer = torch.optim.AdamW(learned, rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.05, cycle_momentum=False)
    depths = torch.arange(config["block_size"])
    states = {}
    for _ in range(steps):
        ids, start = texts[index := int(torch.randint(len(texts), ()))]
        with torch.no_grad():
            taps, last = states[index] = states.get(index) or drafter.states(model, ids)
        chosen = start + torch.randperm(len(ids) - 1 - start)[:anchors]
        places = chosen[:, None] + depths
        importance = torch.exp(-depths / 4) * (places < len(ids) - 1)
        places = places.clamp(max=len(ids) - 2)
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                needed, which = places.unique(return_inverse=True)
                wanted = model.lm_head(last[needed]).float().softmax(-1)[which]
            rows = drafter.rows(ids, taps, chosen)
            logs = drafter.logits(rows, ids[places]).float().log_softmax(-1)
            sure = drafter.confidence(rows, ids[places]).float()
        overlap = torch.minimum(logs.detach().exp(), wanted).sum(-1)  # which the paper trains the confidence head on
        losses = functional.binary_cross_entropy_with_logits(sure, overlap, reduction="none") - (wanted * logs).sum(-1)
        optimizer.zero_grad()
        ((losses * importance).sum() / importance.sum()).backward()
        torch.nn.utils.clip_grad_norm_(learned, 1)
        optimizer.step()
        schedule.step()
    return {name: drafter.weights[name].detach().numpy() for name in weights}
