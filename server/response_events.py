"""A reply to /v1/responses: a list of items, each a thought, a text or a call, and the events that stream them."""

import json
from collections.abc import Iterator

from mobilize.chat.chat import ChatEngine
from mobilize.chat.reply import Chunk, Usage
from mobilize.server.answers import Update
from mobilize.server.documents import Document, Reply, arguments_of, new_id
from mobilize.server.errors import ApiError
from mobilize.server.recent_items import RecentItems
from mobilize.server.response_input import ResponseBody
from mobilize.server.worker import Ticket

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "top_p",
    "truncation",
}


class ResponseReply(Reply):
    def __init__(self, engine: ChatEngine, model: str, ticket: Ticket, body: ResponseBody, recent: RecentItems) -> None:
        super().__init__(engine, model, ticket, per_prompt=1)
        self._id = new_id("resp_")
        self._recent = recent if body.store else None
        self._settings = body.model_dump(include=_ECHOED)
        self._settings |= body.model_dump(include={"text", "tools", "tool_choice"}, by_alias=True, exclude_unset=True)
        self._items: list[Document] = []  # the finished items
        self._open: Document | None = None  # the thought or the text that is being written
        self._pieces: list[Chunk] = []  # the chunks of the open item
        self._sent = 0

    def add(self, update: Update) -> Iterator[Document]:
        (choice,) = self._choices
        content = update.content
        if not choice.chunks:
            for kind in ("created", "in_progress"):
                yield {"type": f"response.{kind}", "response": self._document("in_progress")}
        if isinstance(content, Usage):
            choice.usage = content
            yield from self._close("incomplete" if choice.finish_reason == "length" else "completed")
            return
        choice.chunks.append(content)
        if self._pieces and self._pieces[0].kind != content.kind:
            yield from self._close("completed")
        yield from self._call(content) if content.kind == "tool_call" else self._piece(content)

    def event(self, document: Document) -> str:
        numbered = document | {"sequence_number": self._sent}
        self._sent += 1
        return f"event: {document['type']}\ndata: {json.dumps(numbered)}\n\n"

    def ending(self, error: ApiError | None) -> str:
        if error is None:
            response = self.whole()
            return self.event({"type": f"response.{response['status']}", "response": response})
        # The `openai` client raises what stands under `error`, and other clients read the fields beside it.
        return self.event(error.document()["error"] | {"type": "error"} | error.document())

    def whole(self) -> Document:
        usage = self.usage()
        is_cut = self._choices[0].finish_reason == "length"
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"],
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        details = {"incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        return self._document("incomplete" if is_cut else "completed") | details | {"usage": counts} | self.extras()

    def _document(self, status: str) -> Document:
        head = {"id": self._id, "object": "response", "created_at": self._created, "model": self._model}
        defaults = {"tools": [], "tool_choice": "auto", "store": False, "error": None}
        return head | defaults | self._settings | {"status": status, "output": list(self._items)}

    def _call(self, call: Chunk) -> Iterator[Document]:
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "name": call.text}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        arguments = arguments_of(call)
        self._choices[0].calls.append(item)
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield {"type": "response.function_call_arguments.delta", **place, "delta": arguments}
        yield {"type": "response.function_call_arguments.done", **place, "name": call.text, "arguments": arguments}
        yield from self._finish(item | {"arguments": arguments, "status": "completed"})

    def _piece(self, chunk: Chunk) -> Iterator[Document]:
        """Streams a chunk of a thought or a text, and first opens an item for it if none is open."""
        self._pieces.append(chunk)
        if self._open is None:
            thought = {"type": "reasoning", "id": new_id("rs_"), "summary": []}
            message = {"type": "message", "id": new_id("msg_"), "role": "assistant"}
            self._open = thought if chunk.kind == "thought" else message
            yield self._item_event("added", self._open | {"content": [], "status": "in_progress"})
            yield {"type": "response.content_part.added", **self._place(), "part": self._part("")}
        yield {"type": f"response.{self._part('')['type']}.delta", **self._place(), "delta": chunk.text, "logprobs": []}

    def _close(self, status: str) -> Iterator[Document]:
        if self._open is None:
            return
        part = self._part("".join(piece.text for piece in self._pieces))
        yield {"type": f"response.{part['type']}.done", **self._place(), "text": part["text"], "logprobs": []}
        yield {"type": "response.content_part.done", **self._place(), "part": part}
        yield from self._finish(self._open | {"content": [part], "status": status})
        self._open, self._pieces = None, []

    def _finish(self, item: Document) -> Iterator[Document]:
        if self._recent:
            self._recent.keep(item)
        yield self._item_event("done", item)
        self._items.append(item)

    def _item_event(self, stage: str, item: Document) -> Document:
        return {"type": f"response.output_item.{stage}", "output_index": len(self._items), "item": item}

    def _place(self) -> Document:
        """Returns the fields by which an event names the open item."""
        assert self._open
        return {"item_id": self._open["id"], "output_index": len(self._items), "content_index": 0}

    def _part(self, text: str) -> Document:
        if self._pieces[0].kind == "thought":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}
