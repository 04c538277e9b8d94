"""The real LiteRT-LM renders each portable template, and transformers renders its original."""

import re

import litert_lm
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from converters.sources.tokenizer import SourceTokenizer
from converters.templates import make_portable
from edge.errors import TemplateError
from edge.templates.chat_template import ChatTemplate
from edge.templates.controls import find_control_tokens
from edge.templates.markup import Markup
from tests.support.paths import ROOT

HERE = ROOT / "tests"
BUNDLE = HERE / "fixtures" / "llama-static" / "model.litertlm"
FAMILIES = {path.stem: path.read_text(encoding="utf-8") for path in sorted((HERE / "templates").glob("*.jinja"))}
TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>", "image_token": "<img>"}


def said(role, content):
    return {"role": role, "content": content}


SYSTEM = said("system", " Be brief. /think\n")
CHAT = [
    said("user", "  Grüße, {{ 世界 }} 😀\n"),
    said("assistant", '<think>\nHm.\n</think>\n\nIt\'s "fine". '),
    said("user", "And\\now?"),
    said("assistant", "Yes."),
    said("user", "Bye"),
]
DATA = {
    "z": [1, 2.5, None, True, [], {}],
    "B": {"it's": 'é<"&\n', "both": "'\"\\"},
    "a": None,
    "items": [1e-07, 1.25e20, 0.0, -3.5e-05],
}


@pytest.fixture(scope="module")
def engine():
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    with litert_lm.Engine(str(BUNDLE), cache_dir=":nocache") as engine:
        yield engine


def in_transformers(source, messages, add_generation_prompt=True, **variables):
    texts, _ = render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=add_generation_prompt, **TOKENS, **variables
    )
    return texts[0]


def in_litert_lm(engine, portable, messages, tools=None, **variables):
    options = {"chat_template": portable.source, "messages": messages[:-1], "extra_context": variables, "tools": tools}
    with engine.create_conversation(**options) as conversation:
        return "<bos>" * portable.start_token + conversation.render_message_to_string(messages[-1])


def in_jinja2(portable, messages, add_generation_prompt=True, **variables):
    text = in_transformers(portable.source, messages, add_generation_prompt, **variables)
    return "<bos>" * portable.start_token + text


def portable_form(source, tokens=TOKENS):
    """With a tokenizer whose added tokens are the markers that the template spells."""
    added = sorted({*re.findall(r"<\|[^\s<>]+>|<end>|\[/?INST\]", source), *tokens.values()})
    flags = {"special": True, "normalized": False, "rstrip": False}
    definition = {"added_tokens": [{"id": index, "content": text, **flags} for index, text in enumerate(added)]}
    markup = Markup(ChatTemplate(source, tokens), ())
    controls = find_control_tokens(markup, added, added, (), ())
    return make_portable(markup, SourceTokenizer(definition, tokens), controls, {})


def as_read_by(family, messages):
    if family != "smolvlm":
        return messages
    return [said(message["role"], [{"type": "text", "text": message["content"]}]) for message in messages]


@pytest.mark.parametrize("system", [[], [SYSTEM]], ids=["plain", "system"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_turn_renders_as_in_transformers(engine, family, system):
    portable = portable_form(FAMILIES[family])
    for length in range(1, len(CHAT) + 1):
        messages = system + CHAT[:length]
        asking = length % 2 == 1
        expected = in_transformers(FAMILIES[family], as_read_by(family, messages), asking)
        assert in_jinja2(portable, messages, asking) == expected
        if asking and (family, bool(system), length > 1) != ("mistral", True, True):
            assert in_litert_lm(engine, portable, messages) == expected


@pytest.mark.parametrize(
    ("family", "added"),
    [
        ("llama2", "<bos>[INST] Bye [/INST]"),
        ("llama3", "<|head|>user<|/head|>\n\nBye<|eot|><|head|>assistant<|/head|>\n\n"),
        ("mistral", "[INST] Bye[/INST]"),
        ("phi", "\n<|user|>\nBye<|end|>\n<|assistant|>\n"),
        ("qwen3", "\n<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n"),
        ("smolvlm", "\nUser: Bye<end>\nAssistant:"),
    ],
)
def test_a_live_chat_is_fed_all_that_follows_the_end_token(engine, family, added):
    source = portable_form(FAMILIES[family]).source
    with engine.create_conversation(chat_template=source, system_message="S", max_output_tokens=2) as conversation:
        conversation.send_message("Hi")
        assert conversation.render_message_to_string("Bye") == added
        before = conversation.token_count
        conversation.send_message("Bye")
        assert conversation.token_count - before == len(engine.tokenize(added)) + 2


def test_a_system_message_that_would_move_on_stays_in_the_first_turn(engine):
    text = in_litert_lm(engine, portable_form(FAMILIES["mistral"]), [said("system", "S"), *CHAT[2:]])
    assert text == "<bos>[INST] S\n\nAnd\\now?[/INST] Yes.<eos>[INST] Bye[/INST]"


def test_the_start_token_is_fed_once(engine):
    portable = portable_form(FAMILIES["gemma"])
    with engine.create_conversation(chat_template=portable.source, max_output_tokens=1) as conversation:
        conversation.send_message("Hi")
        prompt = engine.tokenize(in_transformers(FAMILIES["gemma"], [said("user", "Hi")]))
        assert conversation.token_count == len(prompt) + 1


@pytest.mark.parametrize(
    ("opening", "start_token"),
    [
        ("{{ bos_token }}", True),
        ("{{ bos_token ~ bos_token }}", True),
        ("", False),
        ("<bos>", False),
        (" {{ bos_token }}", False),
        ("{{ bos_token if messages[0].role != 'system' }}", False),
    ],
)
def test_the_start_token_is_set_only_if_every_chat_opens_with_the_variable(engine, opening, start_token):
    source = opening + "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    portable = portable_form(source)
    assert portable.start_token is start_token
    for messages in (CHAT, [SYSTEM, *CHAT]):
        assert in_litert_lm(engine, portable, messages) == in_transformers(source, messages)


def test_a_token_that_the_checkpoint_lacks_is_undefined(engine):
    portable = portable_form("{{ bos_token }}{{ eos_token is defined }}", {})
    assert in_litert_lm(engine, portable, CHAT[:1]) == "False"


@pytest.mark.parametrize("family", ["gemma", "smolvlm"])
def test_image_parts_survive(engine, family):
    messages = [said("user", [{"type": "image", "path": "cat.png"}, {"type": "text", "text": "What is it?"}])]
    expected = in_transformers(FAMILIES[family], messages)
    assert in_litert_lm(engine, portable_form(FAMILIES[family]), messages) == expected


def test_a_template_for_strings_joins_text_parts_and_refuses_images(engine):
    portable = portable_form(FAMILIES["phi"])
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    assert in_litert_lm(engine, portable, [said("user", parts)]) == "<|user|>\na b<|end|>\n<|assistant|>\n"
    with pytest.raises(TemplateError, match="takes no image"):
        ChatTemplate(portable.source, {}).render([said("user", [{"type": "image"}])])


class Weather(litert_lm.Tool):
    def get_tool_description(self):
        return {"type": "function", "function": {"name": "weather", "parameters": {"required": ["città"], "x": {}}}}

    def execute(self, param):
        raise NotImplementedError


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_tools_calls_and_results_render_as_in_transformers(engine, family):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"città": "Roma"}}}]}
    result = [{"type": "tool_response", "name": "weather", "response": {"rain": False}}]
    options = {"enable_thinking": False, "today": "2 Feb 2031"}
    expected = in_transformers(
        FAMILIES[family],
        [CHAT[0], call, said("tool", '{"rain": false}')],
        tools=[Weather().get_tool_description()],
        **options,
    )
    portable = portable_form(FAMILIES[family])
    assert in_litert_lm(engine, portable, [CHAT[0], call, said("tool", result)], [Weather()], **options) == expected


EXPRESSIONS = [
    "[data.get('a', 1), data.get('no'), data.get('no', 2), data.get('B').get('both')]",
    "[data.keys()|list, data.values()|list, data.items()|map('first')|list, missing|items|list]",
    "[s.startswith(' \tthe'), s.startswith(('x', ' ')), s.startswith('x'), s.startswith(''), ''.startswith('x')]",
    "[s.endswith('\x1f'), s.endswith(('x', 'y')), s.endswith(''), 'b'.endswith('ab'), not s.endswith('x')]",
    "s.strip() ~ '|' ~ s.lstrip() ~ '|' ~ s.rstrip() ~ '|' ~ s|trim ~ '|' ~ ' '.lstrip() ~ ''.rstrip()",
    "['xyaxy'.strip('yx'), 'xyaxy'.lstrip('yx'), 'xyaxy'.rstrip('yx'), 'xax'|trim('x')]",
    "[' a  b '.split(), 'a,b,,'.split(','), 'a,b,c'.split(',', 1), 'a b c'.split(maxsplit=1), ''.split(',')]",
    "'a)b'.split(')')[0] ~ ('c' ~ 'd')[0] ~ 'e f'.split()[-1].upper() ~ ')[0]' ~ 'g h'.split()[1]",
    "['aaa'.replace('a', ','), 'aaa'.replace('a', 'b', 2), 121|replace('1', ''), 'héllo'.find('l'), s.find('#')]",
    "['ab'.find(''), ''.find('')]",
    "['aab'.removeprefix('a'), 'aab'.removeprefix('b'), 'abb'.removesuffix('b'), 'ab'.removesuffix('')]",
    "[', '.join(['a', 'b']), data.z|join('/'), messages|join(attribute='role')]",
    "s.upper() ~ s.lower() ~ s.title() ~ s|title ~ 'aB'.capitalize() ~ true|upper ~ none|trim",
    "['{} {{{x}}} {}'.format(1, none, x=true), '{1}{0}'.format('a', 'b'), '%s=%03d' % ('a', 7), '%s!'|format('b')]",
    "data",
    "data|string ~ true ~ none ~ missing ~ 1.0",
    "data|tojson",
    "data|tojson(indent=2)",
    "data|tojson(indent=0, sort_keys=true)",
    "data|tojson(ensure_ascii=False, separators=(',', ':'))",
    "{1: '\x01\x7f', 'k': data.z[1:]}|tojson(false, '\t')",
    "[none is none, missing is none, data.a is not none, tools is none, documents is defined, now is defined]",
    "[data.z|reject('none')|list, [data]|selectattr('a', 'none')|list|length, data.z|select('mapping')|list]",
    "[s is sequence, data is sequence, data.z[1:] is sequence, none is iterable, 1 is iterable, true is number]",
    "[missing|length, missing|default(none), ''|default('b', boolean=true), 4 is divisibleby 2, 1 is in [1]]",
    "[data.z[::-1], [][::-1], 'héllo'[::-1], ''[::-1], data.z[1:-1], data.z[::2], 'héllo'[-4:3]]",
    "[3 > 2 > 1, 1 < 3 < 2, 1 not in [2], -2 ** 2, 7 // 2, 7 / 2, 1 - (2 - 3), not 1 == 2, 0 or 'a', +1]",
    "[['b', 'A', 'c']|sort(true), data|dictsort|map('first')|list, [1, 1, 2]|unique|sum, '7'|int, [1, 2]|max]",
    "'x.strip() y.items() z.startswith(1) {% generation %} }} \\\\ \\' \\r \\u2028 \\x01 😀'",
    "['a\\r\\nb\\x0c\\nc\\n'.splitlines(), ''.splitlines(), '\\n'.splitlines(), 'a\\u2028b'.splitlines()]",
    "['a, b, c'.rsplit(', ', 1), 'a b c'.rsplit(maxsplit=1), 'ab'.rsplit('x'), 'a,b'.rsplit(',')]",
    "['a\\n\\nb\\n'|indent, 'a\\n\\nb'|indent(2, true), 'a\\n\\nb'|indent('> ', blank=true), ''|indent(first=true)]",
    "strftime_now('%Y')|length",
]
STATEMENTS = [
    "a\n  {% if true %}\n b\n  {% endif %}\n{#- c #} {%+ if true +%}\n{% endif %} {% raw %}{{ d }}{% endraw %}\n\n",
    "{% set a = 0 %}{% for i in [1, 2] %}{{ a }}{% set a = i %}{% endfor %}{{ a }}",
    "{% for c in 'ab' %}{{ loop.last }}{{ loop.cycle(1, 2) }}{% endfor %}{% for c in [] %}{% else %}-{% endfor %}",
    "{% for i in range(5) %}{% for j in range(4) %}{% if j == 1 %}{% continue %}{% elif j > i %}{% break %}!"
    "{% endif %}{{ j }}{% endfor %}{% if i == 3 %}{% break %}{% endif %};{% endfor %}",
    "{% for key, value in data.B.items() if key != 'both' %}{{ key }}={{ value }}{{ loop.length }}{% endfor %}",
    "{% macro f(n, end='.') %}{{ n }}{{ f(n - 1, end=end) if n else g(end) }}{% endmacro %}"
    "{% macro g(x) %}{{ x }}{{ late }}{{ eos_token }}{% endmacro %}{% set late = 'L' %}{{ f(2) }}{{ f(0, '!') }}",
    "{% set n = 1 %}{% set t = 'ab' %}{% set ns = namespace(v=0) %}{% macro f() %}{% set n = n + 1 %}{{ n }}"
    "{{ t[1:] }}{% set ns.v = 5 %}{% endmacro %}{{ f() }}{{ n }}{{ ns.v }}",
    "{% set a = 1 %}{% set b | upper | trim %} x{% set a = 2 %} {% endset %}{{ b }}{{ a }}"
    "{% filter replace('y', 'z') %}y{% endfilter %}{% set ns = namespace() %}{% set ns.v %}v{% endset %}{{ ns.v }}",
    "{% set a, b = 1, 2 %}{% with a = b, b = a %}{{ a }}{{ b }}{% endwith %}{% with c = 3 %}{{ a + c }}{% endwith %}",
    "{% set a = 1 %}{%- generation -%} {% set a = 2 %}{{ a }} {%- endgeneration -%} {{ a }}",
]


@pytest.mark.parametrize("source", [*("{{ " + expression + " }}" for expression in EXPRESSIONS), *STATEMENTS])
def test_a_construct_renders_as_in_transformers(engine, source):
    variables = {"data": DATA, "s": " \tthey're A1b-c_d (éCHO)\u3000\x1f"}
    expected = in_transformers(source, CHAT[:1], **variables)
    portable = portable_form(source)
    assert in_litert_lm(engine, portable, CHAT[:1], **variables) == expected
    assert in_jinja2(portable, CHAT[:1], **variables) == expected


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("{{ s.zfill(3) }}", "method `zfill`"),
        ("{{ s.startswith('a', 1) }}", "method `startswith` with these arguments"),
        ("{{ '{:>3}'.format(s) }}", "method `format`"),
        ("{{ s|filesizeformat }}", "filter `filesizeformat`"),
        ("{{ s|map('title') }}", "filter `map` with 'title'"),
        ("{{ s|select('sequence') }}", "test 'sequence'"),
        ("{{ s|tojson(ensure_ascii=true) }}", "`ensure_ascii`"),
        ("{{ s is callable }}", "test `callable`"),
        ("{{ s[3::-1] }}", "slice"),
        ("{{ range(*s) }}", "`*`"),
        ("{{ joiner() }}", "`joiner`"),
        ("{% include 'other' %}", "`Include`"),
        ("{% for i in s recursive %}{% endfor %}", "recursive loop"),
        ("{% for i in s %}{% break %}{% else %}-{% endfor %}", "`else`"),
        ("{% for i in s %}{% set t %}{% break %}{% endset %}{% endfor %}", "`set` or `filter` block"),
        ("{{ messages[-1].content }}", "rewrites earlier turns"),
    ],
)
def test_what_cannot_be_carried_over_is_named(source, named):
    with pytest.raises(TemplateError, match=re.escape(named)):
        portable_form(source)


def test_the_output_does_not_depend_on_the_order_of_the_tokens():
    assert portable_form(FAMILIES["gemma"], dict(reversed(TOKENS.items()))) == portable_form(FAMILIES["gemma"])
