"""The latest responses, in memory, for `previous_response_id`."""

from collections import OrderedDict

from pydantic_core import from_json, to_json

from .fields import Json

MOST_RESPONSES, MOST_BYTES = 1000, 64 << 20


class ResponseStore:
    """Each has its whole conversation, so it outlives those before it. The unused go first."""

    def __init__(self) -> None:
        self._kept = OrderedDict[str, bytes]()  # JSON takes a fraction of the objects' memory
        self._bytes = 0

    def keep(self, response: Json, items: list[Json]) -> None:
        """`items` are its input."""
        self._kept[response["id"]] = data = to_json([response, items])
        self._bytes += len(data)
        while len(self._kept) > 1 and (
            len(self._kept) > MOST_RESPONSES or self._bytes > MOST_BYTES
        ):
            self.delete(next(iter(self._kept)))

    def find(self, id: str) -> bytes | None:
        """For `unpack`, which may run on any thread."""
        if id in self._kept:
            self._kept.move_to_end(id)
        return self._kept.get(id)

    def delete(self, id: str) -> None:
        self._bytes -= len(self._kept.pop(id))


def unpack(data: bytes) -> tuple[Json, list[Json]]:
    response, items = from_json(data)
    return response, items
