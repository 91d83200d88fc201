"""What a DSpark drafter's round costs at MiniCPM5-2B's shape, and what rounding its weights costs in right guesses.

    python -m benchmarks.dspark cost
    python -m benchmarks.dspark rounding

`cost` uses random weights, and needs 16 GB of disk. `rounding` first trains a small drafter for SmolLM2-135M on that
model's own replies, and then counts its hits on the replies to other prompts.
"""

import argparse
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import PROMPT_TOKENS, THREADS, speed_ratios
from mobilize.bundle.reader import read_bundle
from mobilize.export import export
from mobilize.export.drafters import dspark_weights
from mobilize.export.litert.interpreter import GraphRunner
from mobilize.export.model.guessing.ahead import MEMO
from mobilize.export.model.guessing.tree import NODES
from mobilize.export.weights.calibration.script import prompts_file
from tests.support.checkpoints import minicpm5_checkpoint
from tests.support.drafters import MINICPM5_DSPARK, TINY_DSPARK, carried, save_drafter, sure_weights, tokens_a_step
from tests.support.dspark import train

MOST_PLAIN_STEPS = 2.0
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_DSPARK = TINY_DSPARK | {
    **{"hidden_size": 576, "intermediate_size": 1024, "num_attention_heads": 6, "head_dim": 64, "markov_rank": 128},
    **{"vocab_size": 49152, "mask_token_id": 3, "target_layer_ids": [1, 14, 28], "num_target_layers": 30},
}
BATCHES, REPLIES = 4, 4  # a batch has so many replies to each prompt
REPLY_TOKENS, TRAINING_STEPS = 128, 1200
HELD_OUT = 4  # one prompt in so many

Text = tuple[list[int], int]  # its ids, and where its reply starts


def cost(folder: Path) -> bool:
    model = minicpm5_checkpoint(folder / "2B", "2B")
    drafter = save_drafter(folder / "drafter", MINICPM5_DSPARK, sure_weights(MINICPM5_DSPARK))
    plain, drafted = (
        export(model, output=folder / f"{index}.litertlm", draft=draft, verify=False).path
        for index, draft in enumerate(["none", drafter])
    )
    if (tokens := _step_tokens(drafted)) != NODES:
        raise SystemExit(f"A step ran only {tokens} tokens, so its time would flatter.")
    prefill, decode = speed_ratios(plain, drafted)  # random guesses are all wrong, so each token takes a whole round
    print(
        f"a round of {NODES} tokens: {1 / decode:.2f} plain steps (target {MOST_PLAIN_STEPS}); prefill {prefill:.2f}x"
    )
    return 1 / decode <= MOST_PLAIN_STEPS


def _step_tokens(bundle: Path) -> int:
    runner = GraphRunner(read_bundle(bundle), THREADS)
    runner.prefill(range(PROMPT_TOKENS))
    runner.decode(0)
    return int(carried(runner, MEMO)[-1, 1])


def rounding(folder: Path) -> bool:
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    prompts = tomllib.loads(prompts_file())
    questions = [*prompts["chat"], *prompts["code"], *prompts["maths"]]
    unseen = questions[::HELD_OUT]
    seen = [question for question in questions if question not in unseen]
    texts = [(torch.tensor(ids), start) for _ in range(BATCHES) for ids, start in replies(model, seen * REPLIES)]
    tests = replies(model, unseen * REPLIES)
    weights = train(model.float(), SMOL_DSPARK, texts, TRAINING_STEPS, rate=1e-3)
    drafter = save_drafter(folder / "drafter", SMOL_DSPARK, weights)

    def measured(draft: str | Path) -> float:
        bundle = export(SMOL, output=folder, draft=draft, ctx="1k", verify=False).path
        return tokens_a_step(GraphRunner(read_bundle(bundle)), tests)

    with patch.object(
        dspark_weights, "choose_formats", lambda shape, _: dict.fromkeys(shape.matrices.values(), "fp32")
    ):
        unrounded = measured(drafter)
    rounded = measured(drafter)
    print(f"tokens a step: {measured('lookup'):.3f} with lookup, {unrounded:.3f} unrounded, {rounded:.3f} rounded")
    print(f"rounding keeps {(1 - 1 / rounded) / (1 - 1 / unrounded):.1%} of the hits")
    return True


def replies(model: torch.nn.Module, questions: list[str]) -> list[Text]:
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    given = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**given, max_new_tokens=REPLY_TOKENS, do_sample=True, temperature=0.7)
    texts = []
    for prompt, mask, ids in zip(given["input_ids"], given["attention_mask"], written, strict=True):
        asked = prompt[mask == 1].tolist()
        reply = [token for token in ids[len(prompt) :].tolist() if token != tokenizer.eos_token_id]
        texts.append((asked + reply, len(asked)))
    return [(ids, start) for ids, start in texts if len(ids) > start + 1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["cost", "rounding"])
    measure = {"cost": cost, "rounding": rounding}[parser.parse_args().what]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        return int(not measure(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
