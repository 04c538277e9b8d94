"""Chat templates, in the Jinja dialect that transformers renders."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from edge.errors import TemplateError
from edge.templates import sandbox

Message = Mapping[str, Any]

SYSTEM_ROLES = ("system", "developer")
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn thinking on

_PROBE = "7130258"  # a message's text that no template writes itself
_WIDEST_INDENT = 64


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's tokens for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if indent is None and separators is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys)
    width = indent if isinstance(indent, int) else len(indent or "")
    if width > _WIDEST_INDENT:
        raise TemplateError(f"the chat template indents JSON by more than {_WIDEST_INDENT}")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return "".join(map(sandbox.charge, encoder.iterencode(value)))


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(f"the chat template refuses these messages: {reason}")


@functools.cache
def _environment() -> sandbox.Sandbox:
    extensions = [_GenerationBlock, "jinja2.ext.loopcontrols"]
    environment = sandbox.Sandbox({"tojson": _tojson}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def with_default_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """The chat, opened by the system message `system` unless it begins with one of its own."""
    if system is None or (messages and messages[0]["role"] in SYSTEM_ROLES):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


class ChatTemplate:
    """A template with the values of its token variables, such as `bos_token`."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self.source = source
        self.tokens = dict(tokens)
        if len(source) > sandbox.MOST_SOURCE:
            raise TemplateError(f"the chat template has more than the limit of {sandbox.MOST_SOURCE:,} characters")
        try:
            self._compiled = _environment().compile_metered(source)
        except (MemoryError, RecursionError, SyntaxError, ValueError) as error:  # from Python's own compiler
            raise TemplateError("the chat template is nested too deeply, or has a huge number") from error
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is not valid Jinja: {error} (line {error.lineno})") from error

    def syntax_tree(self) -> nodes.Template:
        return _environment().parse(self.source)

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        thinking: bool | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a chat as a prompt.

        A message's content may be a string or a list of typed parts: the template gets the form that it reads.
        """
        switches = {} if thinking is None else dict.fromkeys(THINKING_SWITCHES, thinking)
        adapted = [self._adapt_content(message) for message in messages]
        return self._render(adapted, add_generation_prompt, {**(variables or {}), **switches, "tools": tools or None})

    @functools.cached_property
    def reads_strings(self) -> bool:
        """Whether the template accepts a message's content as a string."""
        return _PROBE in self._probe(_PROBE)

    @functools.cached_property
    def reads_parts(self) -> bool:
        """Whether the template accepts a message's content as a list of typed parts."""
        text = self._probe([{"type": "text", "text": _PROBE}])
        if _PROBE not in text:
            return False
        prints_whole_list = re.search(f"text['\"]: ['\"]{_PROBE}", text)
        return not prints_whole_list

    def _probe(self, content: Any) -> str:
        try:
            return self._render([{"role": "user", "content": content}], True, {})
        except TemplateError:
            return ""

    def _adapt_content(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, str) and not self.reads_strings and self.reads_parts:
            return {**message, "content": [{"type": "text", "text": content}]}
        if isinstance(content, list) and not self.reads_parts:
            texts = [part.get("text", part.get("placeholder")) for part in content]
            if None in texts:
                part = content[texts.index(None)]
                raise TemplateError(f"the chat template has no place for a message's {part['type']}")
            return {**message, "content": "".join(texts)}
        return message

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool, given: Mapping[str, Any]) -> str:
        variables = {**self.tokens, "tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            return sandbox.render(self._compiled, {**variables, **given, "messages": messages}, len(messages))
        except TemplateError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {type(error).__name__}: {error}") from error
