"""Whether the bundle turns text and chats into the ids that the source does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import edge
from converters.check.passages import QUESTIONS, Medium
from converters.check.reference import Reference
from converters.check.report import Agreement
from converters.check.source import SourceCheckpoint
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
_SHOWN = 24  # characters on each side of a difference


def compare_tokenizers(
    engine: edge.Engine,
    definition: str | None,
    source: SourceCheckpoint,
    reference: Reference,
    text: str,
    notes: list[str],
) -> Agreement:
    """`definition` is the bundle's tokenizer.json, if any. The source's is right, whatever the reference says."""
    note = None
    for probe in (text, *_PROBES, *(f"a {token} b{token}c" for token in source.added_tokens)):
        actual, expected = engine.tokenize(probe), reference.encode(probe)
        if actual != expected:
            difference = _id_difference(engine, actual, expected)
            if actual != source.encode_as_written(probe):
                return Agreement(False, difference)
            note = note or f"The bundle follows tokenizer.json, from which {reference.name} departs: {difference}."
    notes += [note] if note else []
    vocabulary = _vocabulary_difference(json.loads(definition), source) if definition else None
    return Agreement.unless(vocabulary or _start_difference(engine, source))


def _vocabulary_difference(definition: Mapping[str, Any], source: SourceCheckpoint) -> str | None:
    """For the tokens that no probe reaches."""
    actual, expected = _vocabulary(definition), _vocabulary(source.definition)
    for piece, number in expected.items():
        if actual.get(piece) != number:
            return f"{piece!r} has the id {actual.get(piece)} in the bundle, and {number} in the source"
    return None


def _vocabulary(definition: Mapping[str, Any]) -> Mapping[str, int]:
    pieces = definition["model"]["vocab"]
    return {piece: index for index, (piece, _) in enumerate(pieces)} if isinstance(pieces, list) else dict(pieces)


def _start_difference(engine: edge.Engine, source: SourceCheckpoint) -> str | None:
    plain, wrapped = source.encode_as_written("a"), source.encode_as_written("a", wrapped=True)
    if not plain or max(engine.tokenize("a"), default=0) >= engine.vocabulary_size:
        return None
    start, session = wrapped[: wrapped.index(plain[0])], engine.session()
    session.prefill("a")
    found = session.token_ids[: len(start)]
    return None if found == start else f"a text begins with {found} in the bundle, and with {start} in the source"


def compare_templates(engine: edge.Engine, reference: Reference, has_template: bool, notes: list[str]) -> Agreement:
    """The source's text goes through the bundle's tokenizer, so that only the templates can differ."""
    outcomes = list(_chat_differences(engine, reference, has_template, notes))
    return Agreement.unless(next(filter(None, outcomes), None)) if outcomes else Agreement(None)


def _chat_differences(
    engine: edge.Engine, reference: Reference, has_template: bool, notes: list[str]
) -> Iterator[str | None]:
    """An entry for each chat that could be compared."""
    for name, turns in _CHATS.items():
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            text = reference.render(messages)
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
            yield None if actual == expected else f"with {name}, {_text_difference(engine, actual, expected)}"
        elif actual != expected:
            yield f"only the {'bundle' if actual is None else 'source'} refuses a chat with {name}"


def media_difference(engine: edge.Engine, reference: Reference, kind: str, medium: Medium) -> str | None:
    """In the markers and the number of tokens that stand for a picture or a clip."""
    if (expected := reference.media_prompt(kind, medium)) is None:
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


def _text_difference(engine: edge.Engine, actual: list[int], expected: list[int]) -> str:
    ours, theirs = _spelled(engine, actual), _spelled(engine, expected)
    if ours == theirs:
        return _id_difference(engine, actual, expected)
    at = _shared(ours, theirs)
    before, ours, theirs = ours[max(0, at - _SHOWN) : at], ours[at : at + _SHOWN], theirs[at : at + _SHOWN]
    return f"at character {at}, after {before!r}, the bundle has {ours!r} and the reference {theirs!r}"


def _id_difference(engine: edge.Engine, actual: list[int], expected: list[int]) -> str:
    at = _shared(actual, expected)
    before, shown = _spelled(engine, actual[max(0, at - _SHOWN) : at])[-_SHOWN:], slice(at, at + 3)
    ours = f"{actual[shown]} ({_spelled(engine, actual[shown])!r})"
    return f"at token {at}, after {before!r}, the bundle has {ours} and the reference {expected[shown]}"


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _spelled(engine: edge.Engine, ids: Sequence[int]) -> str:
    return engine.detokenize([token for token in ids if token < engine.vocabulary_size])
