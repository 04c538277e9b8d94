"""Builds a whole prompt as token ids, and slots for the embeddings of its pictures and clips.

An encoder runs here only if there is no other way to count its rows, so a prompt that is refused has cost nothing.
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

# For a token id, the runs of tokens that replace its occurrences, in order.
Fills = Mapping[int, deque[Sequence[Token]]]


class PromptBuilder:
    """Builds one model's prompts. The image and audio processors are made when they are first needed."""

    def __init__(
        self,
        extras: Extras,
        decoder: DecoderGraphs,
        tokenizer: Tokenizer,
        encoder_cache: EncoderCache,
        salt: str | None,
    ) -> None:
        self._decoder = decoder
        self._tokenizer = tokenizer
        self._encoder_cache = encoder_cache
        self._salt = salt
        self._vision = extras.vision if decoder.graphs.has(names.VISION_ENCODER) else None
        self._hearing = extras.hearing if decoder.graphs.has(names.AUDIO_ENCODER) else None
        self.markers: list[str] = []  # the texts that stand for media in a prompt
        for config in (self._vision, self._hearing):
            if config:
                self.markers += [config.markers.placeholder, config.markers.token]

    def check_clip_length(self, seconds: float) -> None:
        """Raise ContextError if no prompt has room for such a clip."""
        self._audio_processor.check_length("a clip", seconds)

    def medium(self, item: Image | Audio) -> list[Token]:
        """The tokens of one picture or clip with its markers, for a prompt that has no chat template."""
        expansion = self._process(item, itertools.count())
        texts = expansion.text.split(expansion.spelling) if expansion.token == HOLE else [expansion.text]
        ids = list(self._tokenizer.encode(texts[0]))
        for text in texts[1:]:
            ids += [HOLE, *self._tokenizer.encode(text)]
        return _fill(ids, {expansion.token: deque(expansion.slots)})

    def chat(
        self,
        encoder: ChatEncoder,
        messages: Sequence[Mapping[str, Any]],
        options: PromptOptions,
    ) -> list[Token]:
        """Render messages with the chat template, up to the opening of the assistant's turn.

        The template sees placeholders for media and token ids, which are filled in after tokenizing.
        """
        fills: defaultdict[int, deque[Sequence[Token]]] = defaultdict(deque)
        replacements: defaultdict[str, list[str]] = defaultdict(list)

        def for_template(part: Mapping[str, Any], numbers: Iterator[int]) -> Mapping[str, Any]:
            kind = part["type"]
            if kind == "token_ids":
                fills[HOLE].append(part[kind])
                return {"type": "text", "text": encoder.hole}
            if kind == "text":
                return part
            expansion = self._process(part[kind], numbers)
            fills[expansion.token].extend(expansion.slots)
            place = encoder.hole if expansion.token == HOLE else expansion.spelling
            replacements[expansion.placeholder].append(expansion.text.replace(expansion.spelling, place))
            return {"type": kind, "placeholder": expansion.placeholder}

        def with_placeholders(message: Mapping[str, Any]) -> Mapping[str, Any]:
            if not isinstance(message.get("content"), list):
                return message
            numbers = itertools.count()
            return {**message, "content": [for_template(part, numbers) for part in message["content"]]}

        ids = encoder.encode([with_placeholders(message) for message in messages], replacements, options)
        return _fill(ids, fills)

    def _process(self, item: Image | Audio, numbers: Iterator[int]) -> Expansion:
        """`numbers` counts the pictures of a message, which some models label."""
        if isinstance(item, Image):
            return self._image_processor.process(item, next(numbers))
        return self._audio_processor.process(item)

    @cached_property
    def _image_processor(self) -> "ImageProcessor":
        from edge.prompt.image_processor import ImageProcessor  # it imports Pillow, which text should not wait for

        if self._vision is None:
            raise self._unsupported("pictures", names.VISION_ENCODER)
        sections = (names.VISION_ENCODER, names.VISION_ADAPTER, names.END_OF_VISION)
        media = self._media_processor(self._vision.markers, sections)
        return ImageProcessor(self._vision, media, bidirectional=bool(self._decoder.bidirectional_masks))

    @cached_property
    def _audio_processor(self) -> "AudioProcessor":
        from edge.prompt.audio_processor import AudioProcessor

        if self._hearing is None:
            raise self._unsupported("audio", names.AUDIO_ENCODER)
        sections = (names.AUDIO_ENCODER, names.AUDIO_ADAPTER, names.END_OF_AUDIO)
        media = self._media_processor(self._hearing.markers, sections)
        return AudioProcessor(self._hearing, media)

    def _media_processor(self, markers: Markers, sections: tuple[str, str, str]) -> MediaProcessor:
        tower = Tower(self._decoder, *sections)
        lookup = partial(self._encoder_cache.get, self._salt)
        return MediaProcessor(markers, tower, lookup, self._tokenizer, self._decoder.vocabulary_size)

    def _unsupported(self, media: str, section: str) -> UsageError:
        if self._decoder.graphs.has(section):
            return UsageError(f"edge-lm does not know how this bundle prepares {media}: convert it with `edge convert`")
        return UsageError(f"this model takes no {media}: use one that has an encoder for that")


def _fill(ids: Iterable[int], fills: Fills) -> list[Token]:
    """Replace each id that has a fill with the next one. Every fill must be used, and no hole may be left."""
    tokens: list[Token] = []
    for token in ids:
        if fills.get(token):
            tokens += fills[token].popleft()
        else:
            tokens.append(token)
    if any(fills.values()) or HOLE in tokens:
        raise TemplateError("the chat template leaves out, or repeats, a part of these messages")
    return tokens
