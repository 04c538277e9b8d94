"""Decodes text files in the encodings that editors save."""

import json
from collections.abc import Callable

from edge.errors import EdgeError


def decode_text(data: bytes, name: object, refusal: Callable[[str], EdgeError]) -> str:
    """Decode UTF-8, -16 or -32. A byte-order mark is dropped, as is a carriage return before a line break."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise refusal(f"{name} is not UTF-8 or UTF-16 text (see byte {error.start}): save it as UTF-8") from error
