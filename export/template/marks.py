"""Where the template must put marks so that control tokens in a message stay text. See `chat.control_tokens`."""

from collections.abc import Sequence
from typing import Any

from mobilize.chat.control_tokens import MARK, NO_WIDTH, Breaks, ControlTokens, breaks
from mobilize.export.template.reference import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, Reference, assistant, user


def control_tokens(reference: Reference, metadata: Any, stops: Sequence[int]) -> ControlTokens:
    """The tokens that a message must not be able to forge. `metadata` is an LlmMetadata that has its channels."""
    tokenizer = reference.tokenizer
    frame = reference.try_render([SYSTEM, user(QUESTION)])
    frame += reference.try_render([user(QUESTION), assistant(ANSWER), user(FOLLOW_UP)]) + tokenizer.decode(stops)
    calls = reference.tool_use.calls
    template = str(tokenizer.chat_template) + frame + (calls.start + calls.end if calls else "")
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    thought_markers = [text for channel in metadata.channels for text in (channel.start, channel.end)]
    return ControlTokens.find(added, template, frame, thought_markers)


def find_breaks(reference: Reference, tokens: Sequence[str]) -> Breaks:
    """The replacements that put a mark in each token. Models have hundreds, so their shared prefixes are marked.

    Such a prefix may not occur in another added token, nor in a text that the template may look for in a message.
    """
    kept = "\0".join([str(reference.tokenizer.chat_template), *reference.tokenizer.get_added_vocab()])
    for token in sorted(tokens, key=len, reverse=True):
        kept = kept.replace(token, "\0")
    starts = {next((token[:n] for n in range(1, len(token)) if token[:n] not in kept), token) for token in tokens}
    in_vocabulary = [token for token in tokens if _is_a_word_too(reference, token)]
    # Marks that the message already holds are escaped first, or the tokenizer would delete those too.
    return [*breaks([MARK], MARK), *breaks(in_vocabulary, NO_WIDTH), *breaks(sorted(starts), MARK)]


def _is_a_word_too(reference: Reference, token: str) -> bool:
    """Whether ordinary tokenizing gives the control token once the mark is deleted. Then the break has to stay."""
    backend = reference.tokenizer.backend_tokenizer
    text = f"\n{token}"
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    index = reference.tokenizer.get_added_vocab().get(token)
    return any(piece.id == index for word in words for piece in backend.model.tokenize(word))
