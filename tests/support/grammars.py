"""Sample schemas and grammars."""

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["grå", "<|end|>", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
LARK = 'start: item ("+" item)~0..2\nitem: NUMBER | "(" NUMBER "*" NUMBER ")"\nNUMBER: /[1-9][0-9]?/\n'
