"""The rewriter of chat templates. Jinja must render a rewritten template as it renders the original."""

import re

from converters.chat import read_chat
from converters.sources.checkpoint import Checkpoint
from converters.templates import make_portable
from converters.templates.statements import macro
from edge.errors import TemplateError
from edge.templates.chat_template import ChatTemplate
from edge.templates.controls import find_control_tokens
from edge.templates.markup import Markup
from tests.fuzz.damage import edited
from tests.support.checkpoints import TEMPLATE
from tests.support.paths import FIXTURES, ROOT, TEMPLATES

_PRELUDE = ROOT / "converters/templates/prelude.jinja"
# MiniJinja has none of these objects, so a template that prints one cannot be matched.
_PYTHON_OBJECT = re.compile(r" at 0x|Undefined|Markup\(|dict_items|\('\w+', ", re.IGNORECASE)
_CHAT = [{"role": "user", "content": " Hi, é\n"}, {"role": "assistant", "content": "a b"}]
_CHAT += [{"role": "user", "content": "So?"}]
_TEXTS = ["message.content", "message['role']", "''", "' '", "'a'", "'a,b\\n'", '"it\'s"', "'}}'", "'\\\\'", "'é😀'"]
_ATOMS = [*_TEXTS, "0", "1", "-1", "2.5", "none", "true", "[]", "[1, 'a']", "{'a': 1}", "missing", "message"]
_ATOMS += ["loop.index0", "loop.first"]
_FORMS = [f"(X {sign} X)" for sign in ("+", "-", "*", "/", "//", "~", "==", "<", "in", "not in", "and", "or")]
_FORMS += ["(X if X else X)", "(X if X)", "(not X)", "(-X)", "[X, X]", "{'k': X}", "X[X]", "X[1:]", "X[::-1]", "X[:X]"]
_FORMS += [f"T.{name}()" for name in ("strip", "lstrip", "rstrip", "split", "upper", "lower", "title", "splitlines")]
_FORMS += [f"T.{name}(T)" for name in ("strip", "rstrip", "split", "startswith", "endswith", "find", "count", "join")]
_FORMS += ["(X in (1, 'a'))", "T.endswith((T, T))"]  # a tuple is never printed, as MiniJinja has only lists
_FORMS += ["(7 % X)", "('%s!' % T)"]
_FORMS += ["T.replace(T, T)", "T.split(T, 1)", "T.removeprefix(T)", "message.get(T, X)", "message.get(T)", "X.items()"]
_FORMS += [f"(X|{name})" for name in ("trim", "length", "tojson", "string", "list", "first", "last", "int", "safe")]
_FORMS += ["(X|default(X))", "(X|join(T))", "(X|tojson(indent=2))", "(X|replace(T, T))", "(X|capitalize)"]
_FORMS += [f"(X is {name})" for name in ("string", "none", "defined", "mapping", "iterable", "sequence", "number")]
_STATEMENTS = ["{{ X }}", "{{- X -}} ", "{% if X %}y{% elif X %}z{% else %}n{% endif %}", "{% set v = X %}{{ v }}"]
_STATEMENTS += ["{% for v in X if v %}{{ v }}{% else %}e{% endfor %}", "{% set v %}{{ X }}{% endset %}{{ v }}"]
_STATEMENTS += ["{% macro m(a=X) %}{{ a }}{% endmacro %}{{ m() }}", "{% filter trim %} {{ X }}{% endfilter %}"]
_STATEMENTS += ["{% set a, b = X, X %}{{ b }}", "{% with v = X %}{{ v }}{% endwith %}", "{% raw %}{{ {% endraw %}"]
_SCRAPS = [*"{}%'\"()[].|-\n", "{{", "%}", "{#", "{% break %}", "{% include 'a' %}", " not ", "(*[1])", "(**{})"]


def _filled(form, random, depth):
    """Put an expression for each X, and a text for each T."""

    def part(letter):
        if letter == "X":
            is_atom = not depth or random.random() < 0.4
            return f"({random.choice(_ATOMS)})" if is_atom else _filled(random.choice(_FORMS), random, depth - 1)
        return random.choice(_TEXTS) if letter == "T" else letter

    return "".join(map(part, form))


def _compare_statement(statement):
    """Far quicker than a whole template, as only those macros of the prelude are compiled that the statement needs."""
    original = ChatTemplate("{% for message in messages %}{{ message.content + '' }}" + statement + "{% endfor %}", {})
    expected = original.render(_CHAT)
    source = "".join(macro("chat()", original.syntax_tree().body)) + "{{ chat() }}"
    parts = re.split(r"(?m)^(?=\{%- (?:macro|set) )", _PRELUDE.read_text(encoding="utf-8"))[1:]
    for part in reversed(parts):
        if re.search(r"_lm_\w+", part)[0] in source:
            source = part + source
    try:
        assert _PYTHON_OBJECT.search(expected) or ChatTemplate(source, {}).render(_CHAT) == expected, statement
    except TemplateError as error:
        raise AssertionError(f"{error}: {statement}") from error


def prepare(_):
    tokenizer = read_chat(Checkpoint(FIXTURES / "llama-forms/checkpoint")).tokenizer
    samples = [path.read_text() for path in sorted(TEMPLATES.rglob("*.jinja"))]

    def attempt(random):
        statement = _filled(random.choice(_STATEMENTS), random, 2)
        if random.random() < 0.9:
            return _compare_statement(statement)
        if is_edited := random.random() < 0.3:
            source = edited(random.choice(samples), random, [*_SCRAPS, statement])
        else:
            source = TEMPLATE.replace("{% endfor %}", statement + "{% endfor %}")
        original = ChatTemplate(source, tokenizer.named_tokens)
        expected = None if is_edited else original.render(_CHAT)
        markup = Markup(original, ())
        controls = find_control_tokens(markup, tokenizer.added_ids, tokenizer.special_texts, (), ())
        portable = make_portable(markup, tokenizer, controls, {})
        try:
            rewritten = ChatTemplate(portable.source, tokenizer.named_tokens)
            assert is_edited or _PYTHON_OBJECT.search(expected) or rewritten.render(_CHAT) == expected, statement
        except TemplateError as error:
            raise AssertionError(f"{error}: {statement}") from error
        return None

    return attempt
