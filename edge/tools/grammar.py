"""The grammar of calls to some tools, in a model's own format."""

import logging
from collections.abc import Callable, Collection, Sequence

from edge.errors import UsageError
from edge.grammars import strings
from edge.grammars.compiler import check_grammar, grammar_error
from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import JsonSchema
from edge.grammars.schemas import CLOSE, CLOSE_LIST, COLON, COMMA, OPEN, OPEN_LIST
from edge.templates.markup import CallFormat
from edge.text import python_calls, xml_calls
from edge.tools.notation import GemmaArguments, JsonArguments, PythonArguments, XmlArguments, literal
from edge.tools.parameters import to_standard_schema

_LOG = logging.getLogger("edge")
_BARE_NAME = r"/[^\s\[{]+/"
_ANY_ARGUMENTS = "free"
_OBJECT_IN_A_STRING = r'/"\{(?:[^"\\]|\\(?s:.))*"/'  # as in OpenAI's API, from which some models have learnt it
_NOTATIONS = {"json": JsonArguments, "python": PythonArguments, "xml": XmlArguments}


class CallGrammar:
    """Builds the Lark grammars for calls to the tools that `schemas` describe.

    Calls to the tools named in `strict` are held to their schemas, and all others only to the format's syntax. `term`
    gives a marker in Lark's notation.
    """

    def __init__(
        self, schemas: Sequence[JsonSchema], strict: Collection[str], form: CallFormat, term: Callable[[str], str]
    ) -> None:
        self._form = form
        self._term = term
        self._strict = strict
        # The lines that define each rule for arguments, and the name of each tool's rule.
        self._lines = {_ANY_ARGUMENTS: self._argument_rules(_ANY_ARGUMENTS, {"type": "object"})}
        self._rules: dict[str, str] = {}
        for index, schema in enumerate(schemas):
            function = schema["function"]
            self._rules[function["name"]] = _ANY_ARGUMENTS
            if function["name"] in strict:
                self._enforce_schema(f"tool{index}", function)

    def opened(self) -> str:
        """The grammar of what follows the opening marker. Unless every tool is strict, the model may make up a name."""
        names = list(self._rules)
        return self._build("body", names, several=True, any_name=len(self._strict) < len(names))

    def whole(self, name: str | None, *, forced: bool) -> str:
        """The grammar of a reply that is one call to the tool `name`, or any calls if that is None."""
        form = self._form
        marker = f"({self._term(form.start)})"
        block = f"{marker}? body" if form.bare else f"{marker} body"
        again = f" (GAP? {block})*" if name is None and form.end and not form.listed else ""
        names = list(self._rules) if name is None else [name]
        # Where no marker is needed, only a tool's name tells a call from an answer in JSON.
        any_name = not (forced or form.bare) and len(self._strict) < len(names)
        return self._build(block + again, names, several=name is None, any_name=any_name)

    def _enforce_schema(self, rule: str, function: JsonSchema) -> None:
        schema = to_standard_schema(function.get("parameters"))
        try:
            self._lines[rule] = self._argument_rules(rule, schema)
        except (ValueError, RecursionError) as error:
            _LOG.warning("the schema of the tool %s cannot be forced, only checked: %s", function["name"], error)
            return
        self._rules[function["name"]] = rule

    def _argument_rules(self, rule: str, schema: JsonSchema) -> list[str]:
        """The lines that define `rule`, without what no grammar can hold. Raises ValueError if there can be none."""
        try:
            return self._plain_rules(rule, PlainSchema(schema))
        except (ValueError, RecursionError):
            return self._plain_rules(rule, PlainSchema(schema, lenient=True))

    def _plain_rules(self, rule: str, plain: PlainSchema) -> list[str]:
        quote = self._form.quote
        notation = _NOTATIONS[self._form.syntax]
        rules = GemmaArguments(plain, rule, quote, self._term(quote)) if quote else notation(plain, rule)
        lines = [f"{rule}: {rules.rule()}", *rules.lines]
        check_grammar("\n".join([f"start: {rule}", *lines]))
        return lines

    def _build(self, start: str, names: Sequence[str], *, several: bool, any_name: bool) -> str:
        """The whole grammar for the rule `start`.

        With `several`, one opening marker may lead to several calls. With `any_name`, a call may have any name, and
        only those of strict tools are told apart.
        """
        if any_name:
            names = [name for name in names if name in self._strict]
        lines = [f"start: {start}", r"GAP: /[ \t\r\n]{1,8}/", *self._body_rules(names, several, any_name)]
        for rule in dict.fromkeys([_ANY_ARGUMENTS, *(self._rules[name] for name in names)]):
            lines += self._lines[rule]
        lark = "\n".join(lines)
        if len(self._strict) > 1 and (reason := grammar_error(lark)):  # each schema by itself has been checked
            raise UsageError(f"the strict tools' schemas are too much together, so make fewer strict: {reason}")
        return lark

    def _body_rules(self, names: Sequence[str], several: bool, any_name: bool) -> list[str]:
        """The rule `body`, which is all that follows an opening marker, and the rules that it uses."""
        form = self._form
        end = self._term(form.end)
        if form.quote:
            return [*self._named_rules(names, any_name, "GAP?"), f'body: GAP? "call:" named GAP? {end}']
        if form.syntax == "xml":
            lines = self._named_rules(names, any_name, '">"', f"/{xml_calls.NAME}/")
            return [*lines, f"body: GAP? {literal(xml_calls.FUNCTION)} named GAP? {end}"]
        if form.syntax == "python":
            lines = [*self._named_rules(names, any_name, "", f"/{python_calls.NAME}/"), "call: named"]
        else:
            lines = self._json_call_rules(names, any_name)
        if form.listed:
            further = f" ({COMMA} call)*" if several else ""
            calls = f"{OPEN_LIST} call{further} {CLOSE_LIST}"
        elif several and not form.end:
            calls = 'call (";" GAP? call)*'
        else:
            calls = "call"
        body = f"GAP? {calls} GAP? {end}" if end else f"GAP? {calls}"
        if form.inner:
            label, arguments = map(self._term, form.inner)
            lines += self._named_rules(names, any_name, f"({label} /[A-Za-z0-9]{{9}}/)? {arguments} GAP?")
            body += " | GAP? named"
            if several:
                body += f" ({self._term(form.start)} named)*"
        return [*lines, f"body: {body}"]

    def _named_rules(self, names: Sequence[str], any_name: bool, between: str, any_text: str = _BARE_NAME) -> list[str]:
        """The rule `named`: a bare name, and then the arguments."""
        calls = [f"{literal(name)} {between} {self._rules[name]}" for name in names]
        if any_name:
            calls.append(f"OTHER_BARE_NAME {between} {_ANY_ARGUMENTS}")
        other = " & ".join([any_text, *(f"~{literal(name)}" for name in names)])
        return [f"named: {' | '.join(calls)}", f"OTHER_BARE_NAME: {other}"]

    def _json_call_rules(self, names: Sequence[str], any_name: bool) -> list[str]:
        """The rule `call`: an object with a name and arguments, in either order."""
        orders = []
        for name in names:
            naming = f"name_key {strings.exactly(name)}"
            arguments = f"arguments_key {self._rules[name]}" if name in self._strict else "any_arguments"
            optional = name not in self._strict and not self._form.bare  # a bare call is known by both its keys
            orders.append(f"{naming} (comma {arguments})?" if optional else f"{naming} (comma {arguments})")
            orders.append(f"{arguments} comma {naming}")
        if any_name:
            orders.append("name_key OTHER_NAME (comma any_arguments)?")
            # To forbid a strict tool's name after arguments that break its schema would turn it into another's.
            orders.append(f"any_arguments comma name_key {strings.of_length()}")
        other = " & ".join([strings.of_length(), *(f"~{strings.exactly(name)}" for name in names)])
        return [
            f"call: {OPEN} (kind comma)? ({' | '.join(orders)}) {CLOSE}",
            f"kind: {strings.exactly('type')} {COLON} {strings.exactly('function')}",
            f"name_key: {strings.exactly('name')} {COLON}",
            f"arguments_key: ({strings.exactly('arguments')} | {strings.exactly('parameters')}) {COLON}",
            f"any_arguments: arguments_key ({_ANY_ARGUMENTS} | {_OBJECT_IN_A_STRING})",
            f"comma: {COMMA}",
            f"OTHER_NAME: {other}",
        ]
