"""Turns the options json_schema, regex and grammar into a Lark grammar that llguidance can enforce."""

import json

from edge.errors import UsageError
from edge.grammars.compiler import check_grammar, regex_term
from edge.grammars.schema_tree import JsonSchema


def lark_of(option: str, value: str) -> str:
    """The Lark grammar for a value of the option json_schema, regex or grammar."""
    try:
        if option == "json_schema":
            lark = _schema_grammar(json.loads(value))
        elif option == "regex":
            lark = f"start: {regex_term(value)}"
        else:
            lark = value
        check_grammar(lark)
    except ValueError as error:
        raise UsageError(f"{option} cannot be enforced, so correct or simplify it: {error}") from error
    return lark


def _schema_grammar(schema: JsonSchema) -> str:
    # The other two options do not wait for jsonschema.
    from edge.grammars.plain import PlainSchema
    from edge.grammars.schemas import SchemaRules
    from edge.grammars.sets import with_sets

    try:
        plain = PlainSchema(schema)
        rules = SchemaRules(plain, "json")
        start = f"start: {rules.rule()}"
    except RecursionError as error:
        raise ValueError("it is nested too deeply, or is defined by itself") from error
    return with_sets("\n".join([start, *rules.lines]), plain)
