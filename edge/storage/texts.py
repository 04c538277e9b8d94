"""Text files as editors save them."""

import json
from collections.abc import Callable

from edge.errors import EdgeError


def decoded(data: bytes, name: object, refusal: Callable[[str], EdgeError]) -> str:
    """From UTF-8, -16 or -32, without a byte-order mark or the carriage return before a line break."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise refusal(f"{name} is not UTF-8 or UTF-16 text (see byte {error.start}): save it as UTF-8") from error
