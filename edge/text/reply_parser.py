"""Parts a reply into reasoning, answer and tool calls while it is being written."""

import copy
import re
from collections.abc import Callable, Collection

from edge.templates.markup import CallFormat, Thought
from edge.text.tool_parser import ParsedCall, read_bare, read_calls

_BARE_OPENINGS = ('{"name"', '{"type":"function"')  # without their white space


class _Trimmed:
    """Text that goes out as it comes, but for the white space that a marker may yet turn out to stand beside."""

    def __init__(self) -> None:
        self.begun = False
        self._ready: list[str] = []
        self._space: list[str] = []
        self._after_marker = False

    def add(self, text: str) -> None:
        if self._after_marker and not self.begun:
            text = text.lstrip()
        if words := text.rstrip():
            self._ready += [*self._space, words]
            self._space, self.begun, self._after_marker = [], True, False
        self._space.append(text[len(words) :])

    def fork(self) -> "_Trimmed":
        fork = copy.copy(self)
        fork._ready, fork._space = list(self._ready), list(self._space)
        return fork

    def mark(self) -> None:
        """A marker stands here: the space around it is kept only if there are words on both sides."""
        self._after_marker = True
        if not self.begun:
            self._space = []

    def take(self, *, with_space: bool) -> str:
        if with_space and not self._after_marker:
            self._ready += self._space
            self._space = []
        text, self._ready = "".join(self._ready), []
        return text


class ReplyParser:
    """The result is the same however the text is cut into pieces.

    `special` are the tokenizer's special tokens. Those that are part of a marker, `spelled`, must reach `push` spelled
    out. A marker is text where it marks nothing. `opened` says that the prompt ends inside the thought.

    From the first call on, the reply is gathered and read at its end, as a string in a call may hold any marker.
    Once `verbatim` says so, the text is an answer that a grammar holds, and goes out as it is.
    """

    def __init__(
        self, thought: Thought | None, form: CallFormat | None, special: Collection[str] = (), *, opened: bool = False
    ) -> None:
        self.thinking = opened
        self.verbatim: Callable[[], bool] | None = None
        self.held = ""  # an ending that could grow into a marker
        self.calls: list[ParsedCall] = []
        self._thought, self._form = thought, form
        self._reasoning, self._answer = _Trimmed(), _Trimmed()
        self._reasoning.mark()
        self._gathered: list[str] | None = None
        self._past_calls = self._wrapped = False
        markers = [thought.start, thought.end, *thought.around_answer] if thought else []
        markers += filter(None, [form.start, form.end, form.quote, *form.inner] if form else [])
        self.spelled = {token for token in special if any(marker.startswith(token) for marker in markers)}
        self._markers = sorted({*markers, *self.spelled}, key=len, reverse=True)
        self._beginnings = {marker[:size] for marker in self._markers for size in range(1, len(marker))}
        self._pattern = re.compile("|".join(map(re.escape, self._markers)))

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now safe to show. With `last`, nothing more will come."""
        if self.verbatim and self.verbatim():
            text, self._gathered, self.held = "".join([*(self._gathered or ()), self.held, text]), None, ""
            return "", text
        self._scan(text, last)
        if last and self._gathered is not None:
            self._read_calls("".join(self._gathered))
        settled = self._answer.begun and not (self._form or self._wrapped or self.spelled)
        return self._reasoning.take(with_space=False), self._answer.take(with_space=last or settled)

    def fork(self, *, past_call: bool = False) -> "ReplyParser":
        """An independent copy. With `past_call`, it drops the call that is open, and looks for the next."""
        fork = copy.copy(self)
        fork._reasoning, fork._answer, fork.calls = self._reasoning.fork(), self._answer.fork(), list(self.calls)
        fork._gathered = None if past_call or self._gathered is None else ["".join(self._gathered)]
        fork._answer.begun |= past_call
        return fork

    def call_text(self) -> str | None:
        """If a call has been opened, its text so far, without the marker."""
        if self._form is None or self._gathered is None:
            return None
        text = "".join(self._gathered)
        if text.startswith(self._form.start):
            return text.removeprefix(self._form.start)
        return text if "".join(text.split()).startswith(_BARE_OPENINGS) else None

    def awaited(self) -> str:
        """The text that would open a call if it came next."""
        if self._form is None:
            return ""
        if self._gathered is None:
            return self._form.start.removeprefix(self.held)
        begun = "".join("".join(self._gathered).split())
        return next((opening[len(begun) :] for opening in _BARE_OPENINGS if opening.startswith(begun)), "")

    def _scan(self, text: str, last: bool) -> None:
        text, at = self.held + text, 0
        unsure = range(0) if last else range(max(0, len(text) - len(self._markers[0])), len(text))
        while self._gathered is None:
            cut = next((start for start in unsure if start >= at and text[start:] in self._beginnings), len(text))
            match = self._pattern.search(text, at)
            if match is None or match.start() >= cut:
                self._write(text[at:cut])
                at = cut
                break
            self._write(text[at : match.start()])
            self._meet(match[0])
            at = match.end()
        if self._gathered is None:
            self.held = text[at:]
        else:
            self._gathered.append(text[at:])
            self.held = ""

    def _write(self, text: str) -> None:
        if self.thinking:
            self._reasoning.add(text)
        elif self._form and self._form.bare and self._at_start() and text.lstrip().startswith("{"):
            self._answer.add(text[: text.index("{")])
            self._gathered = [text.lstrip()]
        else:
            self._answer.add(text)

    def _at_start(self) -> bool:
        return not (self._answer.begun or self._past_calls)

    def _meet(self, marker: str) -> None:
        thought = self._thought
        if self._gathered is not None:
            self._gathered.append(marker)
        elif thought and self._marks_thought(thought, marker):
            self.thinking = marker == thought.start
            self._reasoning.mark()
            self._answer.mark()
        elif self.thinking:
            self._write(marker)
        elif thought and self._marks_answer(thought, marker):
            self._wrapped = not self._wrapped
            self._answer.mark()
        elif self._form and marker == self._form.start and not self._past_calls:
            self._gathered = [marker]
        else:
            self._write(marker)

    def _marks_thought(self, thought: Thought, marker: str) -> bool:
        """Once the answer has begun, a marker of ordinary text is one that the model speaks of."""
        if self.thinking:
            return marker == thought.end or (marker == thought.start and not self._reasoning.begun)
        return marker in (thought.start, thought.end) and (not self._answer.begun or self._is_special(marker))

    def _marks_answer(self, thought: Thought, marker: str) -> bool:
        if self._wrapped:
            return marker in thought.around_answer[1:]
        return marker in thought.around_answer[:1] and not self._answer.begun

    def _is_special(self, marker: str) -> bool:
        return marker.startswith(tuple(self.spelled))

    def _read_calls(self, text: str) -> None:
        assert self._form is not None
        self._gathered, self._past_calls = None, True
        for part in (read_calls if text.startswith(self._form.start) else read_bare)(text, self._form):
            if isinstance(part, str):
                self._scan(part, True)
            else:
                self.calls.append(part)
                self._answer.mark()
