"""A text as the speech-token model was trained to see it: a few sentences at a time, with plain punctuation."""

import re
import textwrap
from collections.abc import Iterator

from edge.bundle.media import SynthesisConfig
from edge.errors import UsageError
from edge.text.tokenizer import Tokenizer

# In characters. Each passage pays for the voice's ten seconds in the flow, and one of 40 s would lose its end.
_USUAL, _LONGEST = 200, 300
_ENDING = re.compile(r"""(?<=[.!?…])["'”’)\]]*(?= )""")
_ABBREVIATION = re.compile(r"\b(?:[A-Za-z]|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|No|Fig)\.$")
_CLAUSE = re.compile(r"(?<=[,;:—]) ")
_PLAIN = {"...": ", ", "…": ", ", ":": ",", " - ": ", ", ";": ", ", "—": "-", "–": "-", " ,": ","}
_QUOTES = str.maketrans("“”‘’", "\"\"''")
_SPACE, _UNKNOWN = "[SPACE]", "[UNK]"
_INSIDE_A_CONTROL = re.compile(r"(?<=\[)(?=(?:START|STOP|UNK|SPACE|PAD|SEP|CLS|MASK)\])")


def require_words(text: object) -> None:
    if not isinstance(text, str):
        raise UsageError(f"text must be a string, not {type(text).__name__}")
    if not _sounds(text):
        raise UsageError("the text is empty, or has no letter or digit: give something to say")


def passages(text: str) -> Iterator[str]:
    """Each has something to say. A blank line ends a sentence, and one that is too long is cut between clauses."""
    passage = ""
    for paragraph in re.split(r"\n[^\S\n]*\n", text):
        for part in _parts(" ".join(paragraph.split())):
            if passage and len(passage) + len(part) >= _USUAL:
                yield from filter(_sounds, [passage])
                passage = ""
            passage = f"{passage} {part}".lstrip()
        passage += "." if passage[-1:].isalnum() else ""
    yield from filter(_sounds, [passage])


def _sounds(text: str) -> bool:
    return any(map(str.isalnum, text))


def _parts(paragraph: str) -> Iterator[str]:
    for sentence in _sentences(paragraph):
        for clause in _CLAUSE.split(sentence) if len(sentence) > _LONGEST else [sentence]:
            for start in range(0, len(clause), 100 * _LONGEST):  # textwrap is quadratic in a word's length
                yield from textwrap.wrap(clause[start : start + 100 * _LONGEST], _LONGEST, break_on_hyphens=False)


def _sentences(paragraph: str) -> Iterator[str]:
    start = 0
    for ending in _ENDING.finditer(paragraph):
        end = ending.end()
        if not (_ABBREVIATION.search(paragraph, max(0, end - 5), end) or paragraph[end + 1].islower()):
            yield paragraph[start:end]
            start = end + 1
    yield paragraph[start:]


def plain(passage: str) -> str:
    text = passage[0].upper() + passage[1:] if passage[0].islower() else passage
    for mark, replacement in _PLAIN.items():
        text = text.replace(mark, replacement)
    text = text.translate(_QUOTES).rstrip(" ")
    return text if text.endswith(tuple(".!?-,")) else text + "."


def token_ids(passage: str, tokenizer: Tokenizer, model: SynthesisConfig) -> list[int]:
    """A control token that the passage spells out stays text."""
    parts = (part.replace(" ", _SPACE) for part in _INSIDE_A_CONTROL.split(plain(passage)))
    return [model.text_start, *(token for part in parts for token in tokenizer.encode(part)), model.text_end]


def unknown_characters(text: str, tokenizer: Tokenizer) -> list[str]:
    unknown, characters = tokenizer.id_of(_UNKNOWN), sorted(set(plain(text)))
    return [each for each in characters if not each.isspace() and unknown in tokenizer.encode(each)]
