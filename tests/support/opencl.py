"""What a bundle computes on the rig's GPU, and how much work that takes."""

from dataclasses import dataclass

import numpy as np
import torch

from mobilize.device import load
from mobilize.export.fidelity.scores import score_token
from tests.support.needs import shared_file

CHUNK = 128  # tokens of a prefill


def forced_logits(phone, bundle, vocabulary, texts, **options):
    """Feed each text, which is a prompt and the ids that follow it. Returns each one's ids, and the logits for those.

    A prompt that shares its start with the last one rewinds the cache.
    """
    phone.gpu.force([token for _, following in texts for token in following], vocabulary)
    every = []
    with load(bundle, phone.serial, backend="gpu", **options) as engine:
        for prompt, following in texts:
            with engine.chat(template=False, temperature=0) as chat:
                list(chat.send(prompt, max_tokens=len(following)))
            every.append([*engine.start_ids, *engine.tokenize(prompt), *following])
    ends = np.cumsum([len(following) for _, following in texts])
    *logits, rest = np.split(phone.gpu.logits(), ends)
    assert (len(logits[-1]), len(rest)) == (len(texts[-1][1]), 0)
    return list(zip(every, logits, strict=True))


def kld_on_wikitext(phone, bundle, model, tokenizer, chunks, scored):
    """The mean KLD from a transformers model. Each chunk has 256 tokens before its scored ones."""
    ids = tokenizer(shared_file("text/wikitext-2-test.txt").read_text("utf-8")[: 5000 * chunks])["input_ids"]
    texts = [(tokenizer.decode(ids[at : at + 256]), ids[at + 256 :][:scored]) for at in range(0, 512 * chunks, 512)]
    klds = []
    for tokens, logits in forced_logits(phone, bundle, model.config.vocab_size, texts):
        with torch.no_grad():
            expected = model(torch.tensor([tokens[:-1]]), logits_to_keep=scored).logits[0].numpy()
        klds += [score_token(*pair, 0).kld for pair in zip(expected, logits, strict=True)]
    return float(np.mean(klds))


@dataclass(frozen=True)
class Work:
    launches: int  # for one decoded token, with the sampler's
    written_bytes: int  # likewise
    prefill_launches: int  # for CHUNK tokens
    held_bytes: int  # the most at any time
    kept_bytes: int  # after the work
    waits: bool  # whether the runtime waits for each step to end
    sources: frozenset[str]  # of all the kernels that ran


def count_work(rig, opencl, bundle, maker, **options):
    """Count on a new phone, which has no compiled kernels yet, and without running any."""
    phone = rig.phone(opencl=opencl)
    phone.gpu.pose_as(maker)
    phone.gpu.run_nothing()
    with load(bundle, phone.serial, backend="gpu", **options) as engine:
        for digit, tokens in enumerate([2, CHUNK + 1, 2 * CHUNK + 1]):  # the last token is decoded
            prompt = engine.detokenize(engine.tokenize(f"{digit} " * 2 * tokens)[: tokens - len(engine.start_ids)])
            with engine.chat(template=False, temperature=1, top_k=2, seed=1) as chat:  # a seed prevents any reuse
                list(chat.send(prompt, max_tokens=3))
        kept_bytes = phone.gpu.held_bytes()[-1]
    *_, short, _, _, long, _, step = steps = phone.gpu.steps()
    assert len(steps) == 3 * 3 - 1
    launches = [launch for each in steps for launch in each]
    work = Work(
        launches=len(step),
        written_bytes=sum(launch.written for launch in step),
        prefill_launches=len(long) - len(short),
        held_bytes=max(phone.gpu.held_bytes()),
        kept_bytes=kept_bytes,
        waits=any(launch.after_wait for launch in step),
        sources=frozenset(launch.source for launch in launches),
    )
    phone.power_off()
    return work
