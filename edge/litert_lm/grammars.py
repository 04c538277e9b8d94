"""Makes sure that LiteRT-LM's reply has the form that a regex or a schema demands, or else fails.

LiteRT-LM gives llguidance each token as the vocabulary spells it, and most spell a space or a line break as another
character. So it can write one where the grammar has none, and cannot write one where the grammar demands it.
"""

import json

from edge.errors import BackendError
from edge.grammars.schema_tree import subschemas
from edge.litert_lm.process import Json
from edge.runtime import lacking

# LiteRT-LM's parser holds 2,000 items at a time, and has four for each key that may come next.
_MOST_OPTIONAL_KEYS = 480


def check_schema(schema: Json) -> None:
    """LiteRT-LM gives a schema to llguidance as it is, and so enforces less than edge-lm's own runtime."""
    from edge.grammars.compiler import grammar_error, json_rule  # a reply with no grammar does not wait for llguidance

    if reason := grammar_error(f"start: {json_rule(schema)}"):
        raise lacking(f"this json_schema ({reason})")
    for part in subschemas(schema):
        optional = part.get("properties", {}).keys() - part.get("required", ())
        if len(optional) > _MOST_OPTIONAL_KEYS:
            raise lacking(f"a json_schema with more than {_MOST_OPTIONAL_KEYS} optional properties in one object")


def check_answer(answer: str, option: str, value: str) -> None:
    """Raise BackendError unless a whole answer fits the `value` of the option `regex` or `json_schema`."""
    import llguidance

    from edge.grammars import compiler

    rule = compiler.regex_term(value) if option == "regex" else f"%json {json.dumps(json.loads(value))}"
    grammar = compiler.pack_grammar(f"start: {rule}")
    matcher = llguidance.LLMatcher(compiler.byte_tokenizer(), grammar, log_level=0, limits=compiler.CATCH_UP_LIMITS)
    if not (matcher.consume_tokens(list(answer.encode())) and matcher.is_accepting()):
        raise broken_grammar(option)


def broken_grammar(option: str) -> BackendError:
    cause = "its grammars misread some tokens, such as those with white space or with é"
    return BackendError(f"LiteRT-LM could not keep to the {option}, as {cause}. An app would meet this too")


def crashed_grammar(option: str) -> BackendError:
    """llguidance tokenizes the bytes that must come next, and LiteRT-LM aborts if those end within a character."""
    cause = "it does where all that may come next are letters which begin with one byte, such as é and è"
    return BackendError(f"LiteRT-LM crashed under the {option}, as {cause}. So would an app: spell those in ASCII")
