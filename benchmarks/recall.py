"""Whether a fact from the start of a full context is recalled as transformers recalls it, and the cap is then reached.

python -m benchmarks.recall MODEL [--ctx TOKENS]
"""

import argparse
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mobilize.export import export
from mobilize.runtime import ContextFullError, Engine
from tests.support.needs import shared_file

CODE, ROOM = "48213", 40
ENDLESS = "([a-z]{1,8} ){200}"  # more words than there is room for, so that the model can't stop short of the cap
FACT, QUESTION = f"Remember this: the code of the harbour gate is {CODE}.", "What is the code of the harbour gate?"


def prompt_ids(tokenizer, message: str) -> list[int]:
    return tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True).input_ids


def long_message(tokenizer, tokens: int) -> str:
    """The fact, then WikiText, then the question: about `tokens` in all, with the template."""
    filler = tokenizer.encode(shared_file("text/wikitext-2-test.txt").read_text("utf-8"), add_special_tokens=False)
    room = tokens - len(prompt_ids(tokenizer, f"{FACT}\n\n\n\n{QUESTION}"))
    return f"{FACT}\n\n{tokenizer.decode(filler[:room])}\n\n{QUESTION}"


def ask_and_fill(bundle: Path, message: str):
    """The answer, its usage, and the usage of the reply that ran into the cap."""
    with Engine(bundle) as engine, engine.chat(temperature=0) as chat:
        answer, answered = "".join(chunk.text for chunk in chat.send(message)), chat.usage
        with suppress(ContextFullError):
            list(chat.send("Now tell a story.", regex=ENDLESS))
        return answer, answered, chat.usage


def top_tokens(model: str, prompt: list[int], answer: list[int]) -> list[int]:
    """What transformers would write at each place in the answer."""
    original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logits = original(torch.tensor([prompt + answer[:-1]]), use_cache=False, logits_to_keep=len(answer)).logits
    return logits[0].argmax(-1).tolist()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ctx", type=int, default=8192)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    message = long_message(tokenizer, arguments.ctx - ROOM)
    with tempfile.TemporaryDirectory() as folder:
        bundle = export(arguments.model, ctx=arguments.ctx, output=Path(folder, "recall.litertlm")).path
        answer, answered, last = ask_and_fill(bundle, message)
    print(f"the bundle, after {answered.prompt_tokens} tokens in {answered.first_token_s:.0f} s: {answer!r}")
    filled = last is not None and last.ending == "context full"
    print(f"stopped at {last.prompt_tokens + last.reply_tokens} tokens" if filled else "no reply ran into the cap")
    ours = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    theirs = top_tokens(arguments.model, prompt_ids(tokenizer, message), ours)
    print(f"transformers: {'the same tokens' if theirs == ours else repr(tokenizer.decode(theirs))}")
    return int(not (CODE in answer and theirs == ours and filled))


if __name__ == "__main__":
    sys.exit(main())
