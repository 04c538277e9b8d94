"""Lays a whole prompt out as ids and slots.

No encoder runs here, unless only it can count its rows, so a prompt that is refused has cost nothing.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from edge.bundle import names
from edge.bundle.media import Markers
from edge.bundle.metadata import Extras
from edge.errors import TemplateError, UsageError
from edge.executor import DecoderGraphs, Token
from edge.executor.encoders import EncoderCache, Tower
from edge.media.inputs import Audio, Image
from edge.prompt.processor import Expansion, MediaProcessor
from edge.text.chat import HOLE, ChatEncoder, PromptOptions
from edge.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from edge.prompt.audio_processor import AudioProcessor
    from edge.prompt.image_processor import ImageProcessor

Fills = Mapping[int, deque[Sequence[Token]]]


class PromptBuilder:
    def __init__(
        self,
        extras: Extras,
        decoder: DecoderGraphs,
        tokenizer: Tokenizer,
        rows: EncoderCache,
        salt: str | None,
    ) -> None:
        self._decoder, self._tokenizer = decoder, tokenizer
        self._rows = rows
        self._salt = salt
        self._vision = extras.vision if decoder.graphs.has(names.VISION_ENCODER) else None
        self._hearing = extras.hearing if decoder.graphs.has(names.AUDIO_ENCODER) else None
        media = [settings.markers for settings in (self._vision, self._hearing) if settings]
        self.markers = [text for markers in media for text in (markers.placeholder, markers.token)]

    def medium(self, item: Image | Audio) -> list[Token]:
        """A picture or a clip with its markers."""
        expansion = self._expand(item, itertools.count())
        texts = expansion.text.split(expansion.spelling) if expansion.token == HOLE else [expansion.text]
        ids = [token for text in texts for token in (HOLE, *self._tokenizer.encode(text))][1:]
        return _filled(ids, {expansion.token: deque(expansion.slots)})

    def chat(
        self,
        encoder: ChatEncoder,
        messages: Sequence[Mapping[str, Any]],
        options: PromptOptions,
    ) -> list[Token]:
        """The messages through the template, and then the opening of the assistant's turn."""
        fills: defaultdict[int, deque[Sequence[Token]]] = defaultdict(deque)
        replacements: defaultdict[str, list[str]] = defaultdict(list)

        def for_template(part: Mapping[str, Any], numbers: Iterator[int]) -> Mapping[str, Any]:
            kind = part["type"]
            if kind == "token_ids":
                fills[HOLE].append(part[kind])
                return {"type": "text", "text": encoder.hole}
            if kind == "text":
                return part
            expansion = self._expand(part[kind], numbers)
            fills[expansion.token].extend(expansion.slots)
            place = encoder.hole if expansion.token == HOLE else expansion.spelling
            replacements[expansion.placeholder].append(expansion.text.replace(expansion.spelling, place))
            return {"type": kind, "placeholder": expansion.placeholder}

        def with_placeholders(message: Mapping[str, Any]) -> Mapping[str, Any]:
            numbers = itertools.count()
            return {**message, "content": [for_template(part, numbers) for part in message["content"]]}

        plain = [
            with_placeholders(message) if isinstance(message.get("content"), list) else message for message in messages
        ]
        return _filled(encoder.encode(plain, replacements, options), fills)

    def _expand(self, item: Image | Audio, numbers: Iterator[int]) -> Expansion:
        """A picture takes the next of `numbers`."""
        return self._sight.expand(item, next(numbers)) if isinstance(item, Image) else self._ear.expand(item)

    @cached_property
    def _sight(self) -> "ImageProcessor":
        from edge.prompt.image_processor import ImageProcessor  # with Pillow, which text does not wait for

        if self._vision is None:
            raise self._lacking("pictures", names.VISION_ENCODER)
        sense = self._sense(self._vision.markers, names.VISION_ENCODER, names.VISION_ADAPTER, names.END_OF_VISION)
        return ImageProcessor(self._vision, sense, bidirectional=bool(self._decoder.bidirectional_masks))

    @cached_property
    def _ear(self) -> "AudioProcessor":
        from edge.prompt.audio_processor import AudioProcessor

        if self._hearing is None:
            raise self._lacking("audio", names.AUDIO_ENCODER)
        sense = self._sense(self._hearing.markers, names.AUDIO_ENCODER, names.AUDIO_ADAPTER, names.END_OF_AUDIO)
        return AudioProcessor(self._hearing, sense)

    def _sense(self, markers: Markers, *sections: str) -> MediaProcessor:
        cached = partial(self._rows.get, self._salt)
        return MediaProcessor(
            markers, Tower(self._decoder, *sections), cached, self._tokenizer, self._decoder.vocabulary_size
        )

    def _lacking(self, media: str, section: str) -> UsageError:
        if self._decoder.graphs.has(section):
            return UsageError(f"edge-lm does not know how this bundle prepares {media}: convert it with `edge convert`")
        return UsageError(f"this model takes no {media}: use one that has an encoder for that")


def _filled(ids: Iterable[int], fills: Fills) -> list[Token]:
    tokens: list[Token] = []
    for token in ids:
        tokens += fills[token].popleft() if fills.get(token) else [token]
    if any(fills.values()) or HOLE in tokens:
        raise TemplateError("the chat template leaves out, or repeats, a part of these messages")
    return tokens
