"""Lifting the list of suppressed tokens that older bundles carry for an older runtime."""

import json

from mobilize.bundle.reader import Bundle
from mobilize.bundle.vocabulary import BYTE_LETTERS, is_byte_level, token_ids
from mobilize.chat.conversation import MAX_VOCABULARY


def suppressed_tokens(bundle: Bundle) -> list[int] | None:
    """Returns the tokens to suppress in place of an old bundle's own list, or None to keep that list.

    mobilize 0.2.0 listed every token that ends inside a character from U+F000 to U+FFFF, such as Chinese
    punctuation, because the runtime of its day aborted on them.
    """
    listed = bundle.metadata.suppress_tokens.ids
    if not (listed and bundle.manifest and bundle.metadata.min_runtime_version == "0.18.0"):
        return None
    document = json.loads(bundle.tokenizer() or "{}")
    seconds = ("", *BYTE_LETTERS[0x80:0xC0]) if is_byte_level(document) else ()
    endings = ("<0xEF>", *(BYTE_LETTERS[0xEF] + second for second in seconds))
    kept = {*listed} - {token for text, token in token_ids(document).items() if text.endswith(endings)}
    return sorted(kept) or [MAX_VOCABULARY]  # an empty list would leave the bundle's own in force
