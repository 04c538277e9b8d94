"""Turns the options json_schema, regex and grammar into a Lark grammar that llguidance can enforce."""

import json

from edge.errors import UsageError
from edge.grammars.compiler import check_grammar, json_rule, regex_term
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
    from edge.grammars.schemas import SchemaRules  # the other two options do not wait for jsonschema

    # llguidance names the schema's mistakes, and the keywords that no grammar holds.
    check_grammar(f"start: {json_rule(schema)}")
    rules = SchemaRules(schema, "json")
    return "\n".join([f"start: {rules.rule()}", *rules.lines])
