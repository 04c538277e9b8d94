"""Finds the tokens at the edges of a chat's turns, by which the graphs make up for LiteRT-LM's ways."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from converters import specs
from converters.chat import Chat
from converters.sources.tokenizer import load_tokenizer
from converters.templates import turns
from converters.templates.turns import Seam
from edge.templates.markup import SAMPLE_TOOLS, Markup

_LONGEST_SEAM = 6  # tokens; with a stop token before them, they lie within the narrowest prefill


def with_turn_ends(spec: specs.Model, chat: Chat) -> specs.Model:
    """Name the tokens with which the template ends a reply and a tool call. Without one, the model's own serves."""
    own_end = chat.tokenizer.named_id("eos_token")
    if own_end is None:
        own_end = next((token for token in chat.stop_tokens if isinstance(token, int)), None)
    ends = None if own_end is None else specs.TurnEnds(own_end)
    if chat.markup:
        seams = _Seams(chat, chat.markup)
        ends = seams.turn_ends(ends)
        if ends and ends.before_thought is not None:
            ends = seams.with_media_starts(ends, spec)
    rows = spec.decoder.embedding.table.shape[0]
    if ends is None or max(ends.reply, ends.call or 0, ends.after_call or 0, *ends.openers) >= rows:
        return spec
    return replace(spec, turn_ends=ends)


def with_thoughts(spec: specs.Model, chat: Chat) -> specs.Model:
    """Say where the thoughts of a hybrid begin. If a prompt opens them with plain text, no graph can tell."""
    markup = chat.markup
    if not (spec.decoder.is_hybrid and markup and markup.thinks):
        return spec
    rows = spec.decoder.embedding.table.shape[0]
    added = {text: token for text, token in chat.tokenizer.added_ids.items() if token < rows}
    with_thinking = markup.reply_opening(thinking=True)
    opening = with_thinking or markup.empty_thought or ""
    in_prompt = next((token for text, token in added.items() if opening.startswith(text)), None)
    if opening and in_prompt is None:
        return spec
    call = added.get(markup.calls.start) if markup.calls else None
    return replace(spec, thoughts=specs.Thoughts(in_prompt, call, model_opens=not with_thinking))


class _Seams:
    """The tokens between a reply and the user's next message, and between a call and its result."""

    def __init__(self, chat: Chat, markup: Markup) -> None:
        self._chat = chat
        self._markup = markup
        self._added = chat.tokenizer.added_ids
        self._reply = turns.reply_seam(markup, chat.tokenizer)
        self._call = turns.call_seam(markup, chat.tokenizer)

    def turn_ends(self, fallback: specs.TurnEnds | None) -> specs.TurnEnds | None:
        reply = self._reply
        call = self._call
        ends = specs.TurnEnds(self._last_id(reply.stop)) if reply.stop else fallback
        if ends is None:
            return None
        seams = [reply, call] if call else [reply]
        strays = dict.fromkeys(stray for seam in seams for stray in self._strays(seam))
        ends = replace(ends, strays=tuple(strays))
        if call and call.stop and call.rest and call.stop != reply.stop:
            ends = replace(ends, call=self._last_id(call.stop), after_call=self._following(call)[0])
            seams = [reply]
        return self._with_openers(ends, seams) if self._markup.thinks and self._markup.before_reply else ends

    def with_media_starts(self, ends: specs.TurnEnds, spec: specs.Model) -> specs.TurnEnds:
        """Add the tokens that LiteRT-LM writes just before the rows of a picture and of a clip."""
        if spec.vision:
            markers = spec.vision.settings.markers
            is_tiled = isinstance(spec.vision, specs.GridVision) and spec.vision.tiles
            ends = replace(ends, before_picture=self._last_id(markers.suffix if is_tiled else markers.prefix))
        if spec.audio:
            ends = replace(ends, before_clip=self._last_id(spec.audio.settings.markers.prefix))
        return ends

    def _strays(self, seam: Seam) -> Iterator[specs.StrayEnd]:
        """Each other stop token before this seam, unless the template itself writes it before such a text.

        The seam is known by its tokens up to the first added one, or else by all but the last, which may merge.
        """
        closing = self._added.get(seam.stop)
        others = [token for token in self._chat.stop_tokens if isinstance(token, int) and token != closing]
        if closing is None or not others or not (rest := self._following(seam)):
            return
        ends_at = (count for count, token in enumerate(rest, 1) if token in self._added.values())
        count = min(next(ends_at, max(len(rest) - 1, 1)), _LONGEST_SEAM)
        for token in others:
            opening = (token, *rest[:count])
            if self._native.decode(opening, skip_special_tokens=False) not in self._markup.written_text:
                yield specs.StrayEnd(opening, closing)

    def _with_openers(self, ends: specs.TurnEnds, seams: Sequence[Seam]) -> specs.TurnEnds:
        """Add the token before a thought, if each of these seams has an added token to tell a new turn by."""
        openers = []
        for seam in seams:
            found = [token for token in self._following(seam)[: specs.OPENER_REACH] if token in self._added.values()]
            if not found:
                return ends
            openers.append(found[0])
        before_thought = self._last_id(self._markup.before_reply)
        return replace(ends, before_thought=before_thought, openers=tuple(dict.fromkeys(openers)))

    def _following(self, seam: Seam) -> list[int]:
        """The tokens after the seam's stop, as far as they are the same whichever tool was called."""
        text = seam.rest.partition(SAMPLE_TOOLS[0]["function"]["name"])[0] or seam.rest
        return self._ids(seam.written + text)[len(self._ids(seam.written)) :]

    def _last_id(self, text: str) -> int:
        return self._added[text] if text in self._added else self._ids(text)[-1]

    def _ids(self, text: str) -> list[int]:
        return list(self._native.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _native(self) -> Any:
        """Loading a large tokenizer takes seconds, and many templates need none."""
        return load_tokenizer(self._chat.tokenizer.definition)
