"""The grammar of calls to some tools, in a model's own format."""

import logging
from collections.abc import Callable, Collection, Sequence

from edge.grammars import strings
from edge.grammars.lark import problem
from edge.grammars.schemas import CLOSE, CLOSE_LIST, COLON, COMMA, OPEN, OPEN_LIST
from edge.templates.markup import CallFormat
from edge.tools.functions import Schema
from edge.tools.notation import GemmaArguments, JsonArguments, literal
from edge.tools.parameters import standard

_LOG = logging.getLogger("edge")
_BARE_NAME = r"/[^\s\[{]+/"
_ANY_ARGUMENTS = "free"


class CallGrammar:
    """Calls to the tools named in `strict` are held to their schemas, and all others only to the format's syntax.

    `term` gives a marker in Lark's notation.
    """

    def __init__(
        self, schemas: Sequence[Schema], strict: Collection[str], form: CallFormat, term: Callable[[str], str]
    ) -> None:
        self._form = form
        self._term = term
        self._strict = strict
        self._lines = {_ANY_ARGUMENTS: self._arguments(_ANY_ARGUMENTS, {"type": "object"})}  # of each rule
        self._rules: dict[str, str] = {}  # for the arguments of each tool
        for index, schema in enumerate(schemas):
            function = schema["function"]
            self._rules[function["name"]] = _ANY_ARGUMENTS
            if function["name"] in strict:
                self._force(f"tool{index}", function)

    def opened(self) -> str:
        """What follows the opening marker. Unless every tool is strict, the name may be one that the model made up."""
        names = list(self._rules)
        return self._lark("body", names, several=True, any_name=len(self._strict) < len(names))

    def whole(self, name: str | None, *, forced: bool) -> str:
        """A reply that is one call to the tool of that name, or with no name, any calls."""
        form = self._form
        block = f"({self._term(form.start)}){'?' * form.bare} body"
        again = f" (GAP? {block})*" if name is None and form.end and not form.listed else ""
        names = list(self._rules) if name is None else [name]
        # Where no marker is needed, only a tool's name tells a call from an answer in JSON.
        any_name = not (forced or form.bare) and len(self._strict) < len(names)
        return self._lark(block + again, names, several=name is None, any_name=any_name)

    def _force(self, rule: str, function: Schema) -> None:
        schema = standard(function.get("parameters"))
        try:
            self._lines[rule] = self._arguments(rule, schema)
        except ValueError as error:
            _LOG.warning("the schema of the tool %s cannot be forced, only checked: %s", function["name"], error)
            return
        self._rules[function["name"]] = rule

    def _arguments(self, rule: str, schema: Schema) -> list[str]:
        """The lines that define `rule`. Raises ValueError if llguidance refuses them."""
        quote = self._form.quote
        rules = GemmaArguments(schema, rule, quote, self._term(quote)) if quote else JsonArguments(schema, rule)
        lines = [f"{rule}: {rules.rule()}", *rules.lines]
        if reason := problem("\n".join([f"start: {rule}", *lines])):
            raise ValueError(reason)
        return lines

    def _lark(self, start: str, names: Sequence[str], *, several: bool, any_name: bool) -> str:
        if any_name:
            names = [name for name in names if name in self._strict]
        lines = [f"start: {start}", r"GAP: /[ \t\r\n]{1,8}/", *self._body(names, several, any_name)]
        for rule in dict.fromkeys([_ANY_ARGUMENTS, *(self._rules[name] for name in names)]):
            lines += self._lines[rule]
        return "\n".join(lines)

    def _body(self, names: Sequence[str], several: bool, any_name: bool) -> list[str]:
        form = self._form
        end = self._term(form.end)
        if form.quote:
            return [*self._named(names, any_name, "GAP?"), f'body: GAP? "call:" named GAP? {end}']
        lines = self._in_json(names, any_name)
        if form.listed:
            body = f"{OPEN_LIST} call" + f" ({COMMA} call)*" * several + f" {CLOSE_LIST}"
        else:
            body = "call" + ' (";" GAP? call)*' * (several and not form.end)
        body = f"GAP? {body}" + f" GAP? {end}" * bool(end)
        if form.inner:
            label, arguments = map(self._term, form.inner)
            lines += self._named(names, any_name, f"({label} /[A-Za-z0-9]{{9}}/)? {arguments} GAP?")
            body += " | GAP? named" + f" ({self._term(form.start)} named)*" * several
        return [*lines, f"body: {body}"]

    def _named(self, names: Sequence[str], any_name: bool, between: str) -> list[str]:
        """The rule `named`: a bare name, and then the arguments."""
        calls = [f"{literal(name)} {between} {self._rules[name]}" for name in names]
        if any_name:
            calls.append(f"OTHER_BARE_NAME {between} {_ANY_ARGUMENTS}")
        other = " & ".join([_BARE_NAME, *(f"~{literal(name)}" for name in names)])
        return [f"named: {' | '.join(calls)}", f"OTHER_BARE_NAME: {other}"]

    def _in_json(self, names: Sequence[str], any_name: bool) -> list[str]:
        """The rule `call`: an object with a name and arguments, in either order."""
        orders = []
        for name in names:
            naming = f"name_key {strings.exactly(name)}"
            arguments = f"arguments_key {self._rules[name]}"
            optional = name not in self._strict and not self._form.bare  # a bare call is known by both its keys
            orders.append(f"{naming} (comma {arguments})" + "?" * optional)
            orders.append(f"{arguments} comma {naming}")
        if any_name:
            orders.append(f"name_key OTHER_NAME (comma arguments_key {_ANY_ARGUMENTS})?")
            # To forbid a strict tool's name after arguments that break its schema would turn it into another's.
            orders.append(f"arguments_key {_ANY_ARGUMENTS} comma name_key {strings.of_length()}")
        other = " & ".join([strings.of_length(), *(f"~{strings.exactly(name)}" for name in names)])
        return [
            f"call: {OPEN} (kind comma)? ({' | '.join(orders)}) {CLOSE}",
            f"kind: {strings.exactly('type')} {COLON} {strings.exactly('function')}",
            f"name_key: {strings.exactly('name')} {COLON}",
            f"arguments_key: ({strings.exactly('arguments')} | {strings.exactly('parameters')}) {COLON}",
            f"comma: {COMMA}",
            f"OTHER_NAME: {other}",
        ]
