"""Prepares a text for synthesis as the model saw texts in training: a few sentences at a time, plainly punctuated."""

import re
import textwrap
from collections.abc import Iterator

from edge.bundle.media import SynthesisConfig
from edge.errors import UsageError
from edge.text.tokenizer import Tokenizer

# Lengths of passages, in characters. Short ones are slow, since the flow also runs over the voice's ten seconds for
# each. Long ones are cut off, since the model stops after 40 s of speech.
_USUAL_LENGTH = 200
_MAX_LENGTH = 300
_SENTENCE_END = re.compile(r"""(?<=[.!?…])["'”’)\]]*(?= )""")
_ABBREVIATION = re.compile(r"\b(?:[A-Za-z]|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|No|Fig)\.$")
_CLAUSE_BREAK = re.compile(r"(?<=[,;:—]) ")
_PLAIN_PUNCTUATION = {"...": ", ", "…": ", ", ":": ",", " - ": ", ", ";": ", ", "—": "-", "–": "-", " ,": ","}
_QUOTES = str.maketrans("“”‘’", "\"\"''")
_SPACE = "[SPACE]"
_UNKNOWN = "[UNK]"
_INSIDE_A_CONTROL = re.compile(r"(?<=\[)(?=(?:START|STOP|UNK|SPACE|PAD|SEP|CLS|MASK)\])")


def require_words(text: object) -> None:
    if not isinstance(text, str):
        raise UsageError(f"text must be a string, not {type(text).__name__}")
    if not _has_words(text):
        raise UsageError("the text is empty, or has no letter or digit: give something to say")


def passages(text: str) -> Iterator[str]:
    """Split a text into passages that are synthesized one at a time. Each has a letter or a digit.

    A blank line ends a sentence, and a sentence that is too long is cut between clauses.
    """
    passage = ""
    for paragraph in re.split(r"\n[^\S\n]*\n", text):
        for part in _parts(" ".join(paragraph.split())):
            if passage and len(passage) + len(part) >= _USUAL_LENGTH:
                if _has_words(passage):
                    yield passage
                passage = ""
            passage = f"{passage} {part}".lstrip()
        if passage[-1:].isalnum():
            passage += "."
    if _has_words(passage):
        yield passage


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def _parts(paragraph: str) -> Iterator[str]:
    """Yield a paragraph's sentences. One that is too long comes as clauses, or else as runs of words."""
    for sentence in _sentences(paragraph):
        clauses = _CLAUSE_BREAK.split(sentence) if len(sentence) > _MAX_LENGTH else [sentence]
        for clause in clauses:
            for start in range(0, len(clause), 100 * _MAX_LENGTH):  # textwrap is quadratic in a word's length
                yield from textwrap.wrap(clause[start : start + 100 * _MAX_LENGTH], _MAX_LENGTH, break_on_hyphens=False)


def _sentences(paragraph: str) -> Iterator[str]:
    start = 0
    for ending in _SENTENCE_END.finditer(paragraph):
        end = ending.end()
        if not (_ABBREVIATION.search(paragraph, max(0, end - 5), end) or paragraph[end + 1].islower()):
            yield paragraph[start:end]
            start = end + 1
    yield paragraph[start:]


def _normalise(passage: str) -> str:
    """Capitalise a passage, simplify its punctuation, and end it with a mark."""
    text = passage[0].upper() + passage[1:] if passage[0].islower() else passage
    for mark, replacement in _PLAIN_PUNCTUATION.items():
        text = text.replace(mark, replacement)
    text = text.translate(_QUOTES).rstrip(" ")
    return text if text.endswith(tuple(".!?-,")) else text + "."


def token_ids(passage: str, tokenizer: Tokenizer, config: SynthesisConfig) -> list[int]:
    """Tokenize a passage, between the start and end tokens. A control token that it spells out stays text."""
    ids = [config.text_start]
    for part in _INSIDE_A_CONTROL.split(_normalise(passage)):
        ids += tokenizer.encode(part.replace(" ", _SPACE))
    return [*ids, config.text_end]


def unknown_characters(text: str, tokenizer: Tokenizer) -> list[str]:
    """The characters of a text for which the tokenizer has no token, sorted."""
    unknown = tokenizer.id_of(_UNKNOWN)
    characters = sorted(set(_normalise(text)))
    return [character for character in characters if not character.isspace() and unknown in tokenizer.encode(character)]
