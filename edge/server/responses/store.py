"""Keeps the latest responses in memory, for `previous_response_id` and for reading them again."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request

from edge.server.responses.ids import response_id_of
from edge.server.responses.items import Item, with_output
from edge.server.wire import check_shape

Json = dict[str, Any]

_MOST_BYTES = 64_000_000
_BYTES_PER_OBJECT = 500  # more than Python needs to keep an entry or an item, besides its JSON


class StoredResponse(NamedTuple):
    """All is kept as JSON, whose size is known. It needs no other response, so any may be dropped."""

    response: bytes
    conversation: bytes  # the items of all turns so far, with this response's output
    output: dict[str, bytes]  # by each item's id

    @property
    def size(self) -> int:
        texts = [self.response, self.conversation, *self.output.values()]
        return sum(len(text) + _BYTES_PER_OBJECT for text in texts)

    def items(self) -> list[Item]:
        check_shape(self.conversation)
        return msgspec.json.decode(self.conversation, type=list[Item])


class ResponseStore:
    """Holds up to `most_bytes`, and drops the response that was used longest ago. Any thread may use it.

    A response is found only by its `owner`, which stands for the API key that it was made with.
    """

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self.most_bytes = most_bytes
        self._entries: OrderedDict[tuple[str, str], StoredResponse] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    @staticmethod
    def of(request: Request) -> "ResponseStore":
        store: ResponseStore = request.app.state.responses
        return store

    def add(self, owner: str, response: Json, earlier: Sequence[Item]) -> bool:
        """Keep a response with the items that it answers. Returns False if it alone is more than the store holds."""
        encode = msgspec.json.encode
        output = {item["id"]: encode(item) for item in response["output"]}
        turn = msgspec.convert(response["output"], list[Item])  # without what no prompt needs, such as logprobs
        entry = StoredResponse(encode(response), encode(with_output(earlier, turn)), output)
        if entry.size > self.most_bytes:
            return False
        with self._lock:
            self._entries[owner, response["id"]] = entry
            self._bytes += entry.size
            while self._bytes > self.most_bytes:
                _, oldest = self._entries.popitem(last=False)
                self._bytes -= oldest.size
        return True

    def find(self, owner: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            entry = self._entries.get((owner, response_id))
            if entry:
                self._entries.move_to_end((owner, response_id))
            return entry

    def find_item(self, owner: str, item_id: str) -> Json | None:
        entry = self.find(owner, response_id_of(item_id))
        if entry is None or item_id not in entry.output:
            return None
        return msgspec.json.decode(entry.output[item_id], type=Json)

    def remove(self, owner: str, response_id: str) -> bool:
        """Returns whether the response was there."""
        with self._lock:
            entry = self._entries.pop((owner, response_id), None)
            if entry:
                self._bytes -= entry.size
            return entry is not None
