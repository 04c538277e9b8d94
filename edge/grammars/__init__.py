"""Turns JSON schemas and regular expressions into Lark grammars, and checks values against schemas."""
