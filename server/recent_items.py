"""The items of the latest responses. Vercel's AI SDK names an earlier one by its id, and doesn't send it again."""

import json

from mobilize.server.documents import Document
from mobilize.server.errors import ApiError

MAX_CHARACTERS = 16_000_000


class RecentItems:
    """Keeps items in memory by id, up to MAX_CHARACTERS. The least recently used item is dropped first."""

    def __init__(self) -> None:
        self._items: dict[str, str] = {}
        self._characters = 0

    def keep(self, item: Document) -> None:
        self._items[item["id"]] = text = json.dumps(item, ensure_ascii=False)
        self._characters += len(text)
        while self._characters > MAX_CHARACTERS:
            self._characters -= len(self._items.pop(next(iter(self._items))))

    def find(self, name: str) -> Document:
        if name not in self._items:
            raise ApiError(
                400,
                f"This server doesn't have the item `{name:.200}`: it keeps only the latest, until it stops. Set "
                "`store` to false, so that the client sends each item whole.",
                "input",
            )
        self._items[name] = self._items.pop(name)
        return dict(json.loads(self._items[name]))
