"""Writes constants so that MiniJinja and jinja2 read the same value."""

import math
import re

from edge.errors import TemplateError

_SHORT_ESCAPES = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}

# LiteRT-LM edits a template with regular expressions before it parses it, inside strings too. These are the
# characters that its patterns hang on: `.method(`, `{% generation %}` and `)[0]`.
_REWRITE_TRIGGERS = re.compile(r"\.(?=\w+\()|(?<=\{)%|(?<=\))\[")


def unsupported(construct: str) -> TemplateError:
    return TemplateError(f"the chat template uses {construct}, which LiteRT-LM cannot render as transformers does")


def literal(value: object) -> str:
    if isinstance(value, str):
        text = "".join(_escape(character) for character in value)
        return "'" + _REWRITE_TRIGGERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "'"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and math.isfinite(value):
        return repr(value)
    raise unsupported(f"the constant {value!r}")


def _escape(character: str) -> str:
    if character in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[character]
    if character.isprintable() or ord(character) > 0xFFFF:  # the two engines share no escape beyond four digits
        return character
    return f"\\u{ord(character):04x}"
