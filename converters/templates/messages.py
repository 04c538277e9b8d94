"""Code that turns the messages of LiteRT-LM into those that a template was written for."""

from converters.templates.literals import literal
from converters.templates.statements import block, tag
from edge.templates.markup import CallFormat, Markup

IN_MINIJINJA = "'split' is filter"


def prepared_messages(markup: Markup) -> list[str]:
    """Sets `_lm.messages`."""
    lines = [tag("set _lm = namespace(messages=messages)")]
    # Some versions of LiteRT-LM's Kotlin API give an earlier reply this role.
    lines += _replaced("message.role == 'model'", "role='assistant'")
    if markup.calls or markup.reads_tools:
        lines += _each(_results())
    if markup.calls or markup.reads_tools or markup.thinks:
        # LiteRT-LM leaves the content out of a reply that has only calls or only reasoning.
        lines += _replaced("message.content is undefined", "content=''")
    if markup.thinks:
        # Templates show reasoning only until the next question, but LiteRT-LM lets no rendering change the last one.
        lines += _replaced(f"{IN_MINIJINJA} and message.reasoning_content", "reasoning_content=''")
    if markup.calls and not markup.writes_a_call:
        lines += _each(_calls_as_text(markup.calls))
    if markup.reads_system_tools:
        lines += block("if tools", _tools_in_system_message())
    return lines + _content(markup)


def _each(body: list[str]) -> list[str]:
    """Builds the messages anew, from those that `body` keeps."""
    return [tag("set _lm.given = _lm.messages"), tag("set _lm.messages = []"), *block("for message in _lm.given", body)]


def _keep(message: str) -> str:
    return tag(f"set _lm.messages = (_lm.messages + [{message}])|list")


def _replaced(condition: str, fields: str) -> list[str]:
    return _each([_keep(f"dict(message, {fields}) if {condition} else message")])


def _results() -> list[str]:
    """One message can hold several results, each a part with its tool's name. The name stands in for the id."""
    result = "{'role': 'tool', 'name': part.name, 'tool_call_id': part.name, 'content': _lm_flatten([part])}"
    is_results = (
        "message.role == 'tool' and message.content and message.content is not string "
        "and message.content is not mapping and message.content[0].type == 'tool_response'"
    )
    split = block("for part in message.content", [_keep(result)])
    return block(f"if {is_results}", [*split, tag("else"), _keep("message")])


def _calls_as_text(form: CallFormat) -> list[str]:
    """For a template that shows tools, but passes over a message's `tool_calls`."""
    call = "_lm_json({'name': call.function.name, 'arguments': call.function.arguments})"
    if form.listed:
        opening, between, closing = f"{form.start}[", ", ", f"]{form.end}"
    else:
        opening, between, closing = f"{form.start}\n", f"\n{form.end}\n{form.start}\n", f"\n{form.end}"
    calls = [
        tag("set _lm.text = message.content if message.content is string else _lm_flatten(message.content)"),
        tag(f"set _lm.text = _lm.text ~ ('\\n' if _lm.text else '') ~ {literal(opening)}"),
        *block(
            "for call in message.tool_calls",
            [tag(f"set _lm.text = _lm.text ~ {call} ~ ({literal(closing)} if loop.last else {literal(between)})")],
        ),
        _keep("dict(message, content=_lm.text)"),
    ]
    return block("if message.tool_calls", [*calls, tag("else"), _keep("message")])


def _tools_in_system_message() -> list[str]:
    return [
        *block(
            "if _lm.messages[0].role != 'system'",
            [tag("set _lm.messages = ([{'role': 'system', 'content': ''}] + _lm.messages)|list")],
        ),
        tag("set _lm.text = _lm_json(tools|map(attribute='function')|list)"),
        *_replaced("loop.first", "tools=_lm.text"),
    ]


def _content(markup: Markup) -> list[str]:
    """Each message's content, in a form that the template reads."""
    parts = "message.content is sequence and message.content is not string"
    if not markup.template.reads_parts:
        return _replaced(parts, "content=_lm_flatten(message.content)")
    if markup.template.reads_strings:
        # LiteRT-LM has turned each string into one part, and many templates read parts only from the user.
        single = f"{parts} and message.content|map(attribute='type')|list in [['text'], ['tool_response']]"
        return _replaced(single, "content=_lm_flatten(message.content)")
    return _replaced("message.content is string", "content=[{'type': 'text', 'text': message.content}]")
