"""Trains a tiny Llama with MiniCPM5's template and control tokens until it knows a few chats by heart."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import edit_json, tiny_minicpm5

QUESTION, THOUGHT, ANSWER = "Capital of France?", "France, so one city fits.", "Paris é ñ 😊 你好 1234567"
FOLLOW_UP, SECOND_THOUGHT, SECOND_ANSWER = "And Japan?", "Now Japan.", "Tokyo."
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}
TOOL_QUESTION, CITY = "Weather?", "A<B & 北京"
TOOL_ANSWERS = {"sun": "It is sunny.", "rain": "Take a coat."}
MAX_STEPS = 600


def chats(tokenizer):
    """Each as pieces of text that alternate between what the model is fed and what it writes."""

    def opening(text, think, tools=None):
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False, "enable_thinking": think}
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)

    def next_turn(text, think):
        return "\n" + opening(text, think).removeprefix("<s>")

    def reply(thought, answer, think):
        return f"{thought}\n</think>\n\n" * think + f"{answer}<|im_end|>"

    for first in (False, True):
        for second in (False, True):
            yield [
                *(opening(QUESTION, first), reply(THOUGHT, ANSWER, first)),
                *(next_turn(FOLLOW_UP, second), reply(SECOND_THOUGHT, SECOND_ANSWER, second)),
            ]
    yield [opening(QUESTION, True), "France,", "</think>", f"\n\n{ANSWER}<|im_end|>"]
    call = f'<function name="weather"><param name="city"><![CDATA[{CITY}]]></param></function><|im_end|>'
    for result, answer in TOOL_ANSWERS.items():
        response = next_turn(f"<tool_response>\n{result}\n</tool_response>", False)
        yield [opening(TOOL_QUESTION, False, [TOOL]), call, response, f"{answer}<|im_end|>"]


def trained_minicpm5(folder):
    """The 2B's template, whose prompts hold the same think blocks whether a chat is continued or sent whole."""
    tiny_minicpm5(folder, "2B/chat_template.jinja", intermediate_size=192)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    examples = []
    for pieces in chats(tokenizer):
        encoded = [tokenizer(piece)["input_ids"] for piece in pieces]
        written = [index % 2 == 1 for index, ids in enumerate(encoded) for _ in ids]
        examples.append((torch.tensor([token for ids in encoded for token in ids]), torch.tensor(written)))

    torch.manual_seed(0)
    threads, optimizer = torch.get_num_threads(), torch.optim.Adam(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
    torch.set_num_threads(1)  # at this size a second thread only waits
    for _ in range(MAX_STEPS):
        losses = []
        for ids, written in examples:
            places = written.nonzero()[:, 0]
            logits = model(ids[None], logits_to_keep=places - 1, use_cache=False).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[places], reduction="none"))
        loss = torch.cat(losses)
        if loss.max() < 0.05:
            break
        optimizer.zero_grad()
        loss.square().mean().sqrt().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    torch.set_num_threads(threads)
    assert loss.max() < 0.05, "the model didn't learn its chats"
    model.save_pretrained(folder)
    edit_json(folder / "generation_config.json", do_sample=False)
    return folder
