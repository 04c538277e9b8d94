"""Decodes one request's pictures and clips, within the memory that a request may take for them."""

import contextlib
from collections.abc import Iterator, Sequence

from edge.errors import MediaError
from edge.media.inputs import Audio, Image, watched_audio
from edge.prompt.messages import ChatMessage
from edge.server.errors import Failure
from edge.server.queue import Job
from edge.server.served import Served

_MOST_FILES = 256  # however small, each can become a thousand tokens before the prompt is measured
_BYTES = 4  # of a pixel in Pillow, and of a sample
_LEAST_SIDE = 16  # resizing takes a table in proportion to the longer side, however thin the picture is
_LEAST_RATE = 16_000  # a slower clip is brought up to the model's rate


class MediaLoader:
    def __init__(self, served: Served, job: Job) -> None:
        self._served, self._job, self._taken = served, job, 0.0

    def decode(self, parts: Sequence[tuple[str, ChatMessage]]) -> None:
        """Puts a picture or a clip in place of the bytes in each part, which comes with its place in the request."""
        if len(parts) > _MOST_FILES:
            message = f"the request has {len(parts):,} pictures and clips: send at most {_MOST_FILES}"
            raise Failure(message, param="messages")
        for place, part in parts:
            if (kind := part["type"]) not in self._served.modalities:
                message = f"{self._served.name} takes no {kind} input: leave out {place}, or serve another model"
                raise Failure(message, code="model_not_supported", param=place)
            if kind == "image":
                self._reserve(part[kind], place)
        for place, part in sorted(parts, key=lambda pair: pair[1]["type"] == "image"):  # a clip may yet be too long
            if part["type"] == "audio":
                part["audio"] = self.clip(part["audio"], place)
                continue
            self._job.check()
            with _at(place):
                part["image"] = Image(part["image"])

    def clip(self, data: bytes, place: str) -> Audio:
        before = self._taken

        def watch(samples: float, rate: int) -> None:
            self._job.check()
            self._take(before + _BYTES * samples * max(1, _LEAST_RATE / rate), place)

        with _at(place):
            return watched_audio(data, watch)

    def _reserve(self, picture: bytes, place: str) -> None:
        from edge.media import image  # with Pillow, which text does not wait for

        with _at(place):
            width, height = image.size_of(picture)
        self._take(self._taken + _BYTES * max(width, _LEAST_SIDE) * max(height, _LEAST_SIDE), place)

    def _take(self, total: float, place: str) -> None:
        if total > (limit := self._served.media_bytes):
            message = (
                f"the request's pictures and clips take over {limit / 1e6:g} MB once decoded: "
                "send fewer, smaller or shorter ones, or raise the server's --max-media-mb"
            )
            raise Failure(message, 413, code="request_too_large", param=place)
        self._taken = total


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise Failure(f"{place}: {error}", param=place) from None
