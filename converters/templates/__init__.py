"""Chat templates rewritten so that LiteRT-LM renders them as transformers does."""

from converters.templates import turns
from converters.templates.portable import PortableTemplate, make_portable

__all__ = ["PortableTemplate", "make_portable", "turns"]
