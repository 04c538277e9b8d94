"""The `tokenizers` library, whose versions 0.x and 1.x load a tokenizer.json and fail in different ways."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

from edge.errors import EdgeError

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells a space


def unmarked(piece: str) -> str:
    """A piece with plain spaces. A bundle may hold it in either spelling."""
    return piece.replace(SPACE_MARK, " ")


def native_tokenizer(source: str) -> Any:
    """Load a tokenizer.json so that it never pads or truncates. Version 1 checks nothing until it compiles."""
    loaded: Any = tokenizers.Tokenizer.from_str(source)
    if hasattr(loaded, "compile"):
        loaded.padding = None
        loaded.truncation = None
        return loaded.compile()
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


@contextlib.contextmanager
def tokenizer_faults(refusal: Callable[[str], EdgeError]) -> Iterator[None]:
    """Raise a failure of the library as the error that `refusal` makes.

    The library raises a bare Exception or, for a panic, a BaseException whose class cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise refusal(str(error)) from error
        raise
