"""Checks that the bundle turns text and chats into the same ids as the source does."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import edge
from converters.check.passages import QUESTIONS, Medium
from converters.check.reference import Reference
from converters.check.report import Agreement
from converters.check.source import SourceCheckpoint
from converters.respelling import plain_spellings
from edge.errors import ContextError, TemplateError
from edge.templates.chat_template import Message

_PROBES = (
    "In  1999 it cost 1,234,567.89, or 42% of 0.5e-3.",
    " One space,  two,    four,\ta tab, and one at the end ",
    "Lines\n\nand\n\n\nmore\r\n    lines\n",
    "I'm sure they'LL say it's “fine” — isn’t it?",
    "Café, cafe\u0301, naïve, Ångström, Straße, ﬁn, İstanbul, a\u00a0b",
    "Emoji 🙂, 👩\u200d🔬, 🇳🇿 and ❤\ufe0f",
    "河上有一座桥。川に橋がある。강에 다리가 있다.",
    "Мост, γέφυρα, جسر, पुल, สะพาน",
    "def span(x):\n\treturn x**2  # </end>",
)
# The reply has tabs around it, to show whether they are trimmed. A space there might be the template's own, which
# edge-lm does not write twice and transformers does.
_TURNS = [("user", "Where is it? "), ("assistant", "\tBy the café.\t"), ("user", "And\nwhy?")]
_CHATS = {
    "one message": _TURNS[:1],
    "a system message": [("system", "Be brief."), *_TURNS[:1]],
    "several turns": _TURNS,
}
_SIDES = ("the bundle", "the reference")
_SHOWN = 24  # characters on each side of a difference


def compare_tokenizers(
    engine: edge.Engine,
    definition: str | None,
    source: SourceCheckpoint,
    reference: Reference,
    text: str,
    notes: list[str],
) -> Agreement:
    """Compare the ids of sample texts, the vocabularies and the start tokens.

    `definition` is the bundle's tokenizer.json, if it has one. A bundle that follows the source's tokenizer.json is
    right, whatever the reference says.
    """
    note = None
    for probe in (text, *_PROBES, *(f"a {token} b{token}c" for token in source.added_tokens)):
        actual = engine.tokenize(probe)
        expected = reference.encode(probe)
        if actual != expected:
            difference = _id_difference(engine, actual, expected)
            if actual != source.encode_as_written(probe):
                return Agreement(False, difference)
            if note is None:
                note = f"The bundle follows tokenizer.json, from which {reference.name} departs: {difference}."
    if note:
        notes.append(note)
    vocabulary = _vocabulary_difference(json.loads(definition), source) if definition else None
    return Agreement.unless(vocabulary or _start_difference(engine, source))


def _vocabulary_difference(definition: Mapping[str, Any], source: SourceCheckpoint) -> str | None:
    """The first id whose piece differs. This covers the tokens that no probe reaches."""
    actual = plain_spellings(definition)
    expected = plain_spellings(source.definition)
    for token, piece in expected.items():
        if actual.get(token) != piece:
            return f"the id {token} is {actual.get(token)!r} in the bundle, and {piece!r} in the source"
    return None


def _start_difference(engine: edge.Engine, source: SourceCheckpoint) -> str | None:
    plain = source.encode_as_written("a")
    wrapped = source.encode_as_written("a", wrapped=True)
    if not plain or max(engine.tokenize("a"), default=0) >= engine.vocabulary_size:
        return None
    start = wrapped[: wrapped.index(plain[0])]
    session = engine.session()
    session.prefill("a")
    found = session.token_ids[: -len(engine.tokenize("a"))]
    if found in (start, start or source.start):  # one that only the template writes may begin a plain text too
        return None
    return f"a text begins with {found} in the bundle, and with {start} in the source"


def compare_templates(engine: edge.Engine, reference: Reference, has_template: bool, notes: list[str]) -> Agreement:
    """Compare the prompts of sample chats.

    The source's text goes through the bundle's tokenizer, so that only the templates can differ.
    """
    outcomes = list(_chat_differences(engine, reference, has_template, notes))
    if not outcomes:
        return Agreement(None)
    first_difference = next(filter(None, outcomes), None)
    return Agreement.unless(first_difference)


def _chat_differences(
    engine: edge.Engine, reference: Reference, has_template: bool, notes: list[str]
) -> Iterator[str | None]:
    """Yield, for each chat that can be compared, how the prompts differ, or None if they are equal."""
    for name, turns in _CHATS.items():
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            text = _render_in_full(reference, messages)
        except TemplateError:
            expected = None
        else:
            if text is None or not has_template:
                if has_template or text is not None:
                    yield f"only the {'bundle' if has_template else 'source'} has a chat template"
                return
            expected = engine.tokenize(text)
        try:
            actual: list[int] | None = _prompt_ids(engine, messages)
        except TemplateError:
            actual = None
        except (ContextError, edge.UsageError) as error:
            notes.append(f"The template was not compared on a chat with {name}: {error}.")
            continue
        if actual is not None and expected is not None:
            yield None if actual == expected else f"with {name}, {text_difference(engine, actual, expected)}"
        elif actual != expected:
            yield f"only the {'bundle' if actual is None else 'source'} refuses a chat with {name}"


def _render_in_full(reference: Reference, messages: Sequence[Message]) -> str | None:
    """The source's prompt. If its template drops or refuses a system message, the user says it, as in edge-lm."""
    first, *rest = messages
    if first["role"] == "system":
        as_user = {"role": "user", "content": first["content"]}
        joined = {"role": "user", "content": f"{first['content']}\n\n{rest[0]['content']}"}
        for form in (messages, [as_user, *rest], [joined, *rest[1:]]):
            with contextlib.suppress(TemplateError):
                text = reference.render(form)
                if text is None or all(message["content"].strip() in text for message in messages):
                    return text
    return reference.render(messages)


def media_difference(engine: edge.Engine, reference: Reference, kind: str, medium: Medium) -> str | None:
    """How the prompts differ in the markers or the number of tokens for a picture or a clip, if they do."""
    expected = reference.media_prompt(kind, medium)
    if expected is None:
        return None
    try:
        actual = _prompt_ids(engine, [{"role": "user", "content": [medium, QUESTIONS[kind]]}])
    except TemplateError as error:
        return f"with the {kind}, {error}"
    return None if actual == expected else f"with the {kind}, {_id_difference(engine, actual, expected)}"


def _prompt_ids(engine: edge.Engine, messages: Sequence[Message]) -> list[int]:
    stream = engine.conversation(messages=messages[:-1]).stream(messages[-1]["content"], max_tokens=1)
    stream.close()
    return stream.reply.prompt_ids


def text_difference(
    engine: edge.Engine, actual: list[int], expected: list[int], sides: tuple[str, str] = _SIDES
) -> str:
    """Where two prompts first differ. `sides` names those that gave them."""
    ours = _detokenize(engine, actual)
    theirs = _detokenize(engine, expected)
    if ours == theirs:
        return _id_difference(engine, actual, expected, sides)
    at = common_prefix_length(ours, theirs)
    before = ours[max(0, at - _SHOWN) : at]
    ours = ours[at : at + _SHOWN]
    theirs = theirs[at : at + _SHOWN]
    return f"at character {at}, after {before!r}, {sides[0]} has {ours!r} and {sides[1]} {theirs!r}"


def _id_difference(engine: edge.Engine, actual: list[int], expected: list[int], sides: tuple[str, str] = _SIDES) -> str:
    at = common_prefix_length(actual, expected)
    before = _detokenize(engine, actual[max(0, at - _SHOWN) : at])[-_SHOWN:]
    shown = slice(at, at + 3)
    ours = f"{actual[shown]} ({_detokenize(engine, actual[shown])!r})"
    return f"at token {at}, after {before!r}, {sides[0]} has {ours} and {sides[1]} {expected[shown]}"


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _detokenize(engine: edge.Engine, ids: Sequence[int]) -> str:
    return engine.detokenize([token for token in ids if token < engine.vocabulary_size])
