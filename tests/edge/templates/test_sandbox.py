"""A chat template from a stranger's bundle."""

import tracemalloc

import pytest

import edge
from edge.templates import sandbox
from edge.templates.chat_template import ChatTemplate

BIG = "{% set big = 'a' * 500000 %}"
HELLO = [{"role": "user", "content": "Hello"}]


def rendered(source, messages=HELLO):
    return ChatTemplate(source, {}).render(messages)


def doubling(start, step):
    return f"{{% set n = namespace(v={start}) %}}{{% for _ in range(200) %}}{{% set n.v = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ (messages | attr('__class__')).mro() }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ (messages | select).gi_frame.f_builtins }}",
        "{{ messages.clear() }}",
        "{% include 'README.md' %}",
        "{% import 'README.md' as m %}",
        "{% extends 'README.md' %}",
    ],
)
def test_python_and_the_disk_are_out_of_reach(source):
    with pytest.raises(edge.TemplateError):
        rendered(source)


def test_an_object_in_a_message_shows_no_method(tmp_path):
    with pytest.raises(edge.TemplateError, match="unsafe"):
        rendered("{{ messages[0].file.touch() }}", [{**HELLO[0], "file": tmp_path / "made"}])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 9 }}",
        "{{ 10 ** 9 * [[]] }}",
        "{{ 9 ** 9 ** 9 }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a'.ljust(1000000000) }}",
        "{{ ['a'] | map('center', width=1000000000) | list }}",
        "{{ '%999999999s' % 'a' }}",
        "{{ '%*s' | format(999999999, 'a') }}",
        "{{ '{:{}}'.format('a', '999999999') }}",
        "{{ 'a\tb'.expandtabs(1000000000) }}",
        "{{ (1).to_bytes(1000000000, 'big') }}",
        "{{ 1.5 | round(1000000000, 'ceil') }}",
        "{{ [1] | batch(1000000000, 0) | list }}",
        "{{ [1] | slice(1000000000) | list }}",
        "{{ [[1]] | tojson(indent=1000000000) }}",
        "{{ lipsum(1000000) }}",
        BIG + "{{ big.replace('a', big) }}",
        BIG + "{{ big | replace(new=big, old='') }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ range(2000) | join(big) }}",
        BIG + "{{ range(2000) | map(attribute='x', default=big) | join }}",
        BIG + "{{ ('\n' * 2000) | indent(big, blank=true) }}",
        BIG + "{{ ('{0}' * 2000).format(big) }}",
        BIG + "{{ " + " ~ ".join(["big"] * 500) + " }}",
        BIG + "{% set all %}{% for _ in range(2000) %}{{ big }}{% endfor %}{% endset %}",
        BIG + "{% macro f() %}{% set a = big[1:] %}{% set b = big[2:] %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(60) }}",
        "{% for _ in range(100000) %}" + "a" * 5000 + "{% endfor %}",
        doubling("'a'", "n.v ~ n.v"),
        doubling("'a'", "n.v + n.v"),
        doubling("3", "n.v * n.v"),
        doubling("[]", "[n.v, n.v]") + "{{ n.v }}",
        doubling("0", "{1: n.v, 2: n.v}.values()") + "{{ n.v }}",
        doubling("'\\\\'", "n.v | tojson"),
    ],
    ids=lambda source: source.removeprefix(BIG)[:70],
)
def test_growth_is_refused_before_it_takes_memory(source, monkeypatch):
    monkeypatch.setattr(sandbox, "_SECONDS", 600)
    tracemalloc.start()
    try:
        with pytest.raises(edge.TemplateError):
            rendered(source)
        assert tracemalloc.get_traced_memory()[1] < 128e6
    finally:
        tracemalloc.stop()


def test_a_namespace_does_not_print_what_it_holds():
    assert rendered(doubling("0", "namespace(a=n.v, b=n.v)") + "{{ n.v }}") == "<Namespace>"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "_SECONDS", 0.05)
    with pytest.raises(edge.TemplateError, match="runs for too long"):
        rendered(source)


@pytest.mark.parametrize(
    "source",
    ["{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", "{% for a in b %}" * 30 + "{% endfor %}" * 30, "a" * 200_001],
    ids=["brackets", "loops", "length"],
)
def test_a_template_that_cannot_be_compiled_gets_a_clear_error(source):
    with pytest.raises(edge.TemplateError, match=r"nested too deeply|limit of 200,000"):
        ChatTemplate(source, {})


def test_a_long_chat_fits_the_budget_of_a_template_that_gathers_its_text():
    source = "{% set n = namespace(t='') %}{% for m in messages %}{% set n.t = n.t + '<' + m.content | trim + '>' %}"
    messages = [{"role": "user", "content": "a" * 998}] * 1000
    assert len(rendered(source + "{% endfor %}{{ n.t }}", messages)) == 1_000_000
