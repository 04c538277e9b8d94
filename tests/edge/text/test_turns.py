"""A chat that a template would refuse, or would show only in part, is rearranged. No other chat is."""

import itertools

import pytest

import edge
from edge.errors import TemplateError
from edge.prompt.messages import call_entry, history_of
from edge.templates.chat_template import ChatTemplate
from edge.templates.markup import Markup
from edge.text.history import adapt_history
from edge.text.turns import fit_turns
from tests.support.checkpoints import TEMPLATE, reference_prompt, save_llama
from tests.support.litert_lm import in_litert_lm
from tests.support.paths import TEMPLATES

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
CALL = {"role": "assistant", "content": "", "tool_calls": [call_entry("call00001", "rain", {"city": "Oslo"})]}
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)


def markup_of(name):
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    return Markup(ChatTemplate(source, {"bos_token": "<bos>", "eos_token": "<eos>"}), ())


def chat(*turns):
    """Each turn is a message, or a role's letter, a colon and a text."""
    return [{"role": ROLES[turn[0]], "content": turn[2:]} if isinstance(turn, str) else turn for turn in turns]


def fitted(markup, messages):
    return fit_turns(markup, history_of(messages), (), {})


@pytest.mark.parametrize(
    ("template", "given", "expected"),
    [
        ("llama2", ["u:A", "u:B"], ["u:A\n\nB"]),
        ("llama2", ["u:A", "a:B", "a:C", "u:D"], ["u:A", "a:B\n\nC", "u:D"]),
        ("llama2", ["s:A", "d:B", "u:C"], ["s:A\n\nB", "u:C"]),
        ("llama2", ["s:A", "u:B", "a:C", "s:D", "u:E"], ["s:A", "u:B", "a:C", "u:D\n\nE"]),
        ("llama2", ["s:A", "a:B", "u:C"], ["s:A", "u:...", "a:B", "u:C"]),
        ("smollm3", ["s:A", "u:B", "s:C", "u:D"], ["s:A", "u:B", "u:C", "u:D"]),
        ("gemma", ["s:A", "s:B", "u:C"], ["s:A\n\nB", "u:C"]),
        ("tools/strict", ["s:", "u:A", "a:", "u:B"], ["u:A\n\nB"]),
        ("tools/strict", ["s:A", "t:B", "u:C"], ["s:A", "u:Result of a tool:\n\nB\n\nC"]),
        ("tools/strict", ["u:A", CALL, "t:B", "u:C"], ["u:A", CALL, "t:B", "a:...", "u:C"]),
        ("tools/strict", ["u:A", CALL, "u:B"], ["u:A", CALL, "a:...", "u:B"]),
        (
            "llama2",
            ["u:A", CALL, "t:B", "u:C"],
            ["u:A", 'a:{"name": "rain", "arguments": {"city": "Oslo"}}', "u:Result of rain:\n\nB\n\nC"],
        ),
    ],
    ids=[
        "two of the user's",
        "two of the assistant's",
        "a developer's after the system's",
        "a late system message",
        "a greeting",
        "a late system message that would be left out",
        "a second system message that would be left out",
        "empty messages",
        "a result whose call is gone",
        "a user who interrupts",
        "a call with no result",
        "calls for a template without tools",
    ],
)
def test_a_chat_is_rearranged_no_more_than_its_template_needs(template, given, expected):
    assert fitted(markup_of(template), chat(*given)) == history_of(chat(*expected))


def test_a_chat_that_the_template_shows_whole_stays_as_it_is():
    messages = chat("a:A", "s:B", "d:C", "u:D", "u:", "t:E", "a:F", "a:G", "u:H")
    assert fitted(markup_of("phi"), messages) == messages


@pytest.mark.parametrize("template", ["llama2", "gemma", "mistral", "smollm3", "tools/strict"])
def test_every_order_of_roles_reaches_the_model_whole(template):
    markup = markup_of(template)
    for roles in itertools.product("suatc", repeat=3):
        turns = [CALL if role == "c" else f"{role}:word{index}" for index, role in enumerate([*roles, "u"])]
        messages = fitted(markup, chat(*turns))
        prompt = markup.template.render(adapt_history(markup, messages, ()))
        assert all(prompt.count(turn[2:]) == 1 for turn in turns if turn is not CALL), roles


def test_pictures_keep_their_places_in_a_joined_turn():
    picture = {"type": "image", "placeholder": "<image>"}
    first = {"role": "user", "content": [picture, {"type": "text", "text": "A"}]}
    (turn,) = fit_turns(markup_of("llama2"), chat(first, "u:B", {"role": "user", "content": [picture]}), (), {})
    assert turn["content"] == [picture, {"type": "text", "text": "A\n\nB\n\n"}, picture]


def test_what_no_arrangement_can_show_is_refused():
    last_only = Markup(ChatTemplate("{{ messages[-1].content }}", {}), ())
    assert fitted(last_only, chat("u:A")) == chat("u:A")
    with pytest.raises(TemplateError, match="leaves out some of these messages"):
        fitted(last_only, chat("u:A", "a:B", "u:C"))


def test_both_runtimes_read_the_rearranged_chat_and_keep_the_given_one(tmp_path, load):
    source = save_llama(tmp_path / "source", text={"template": ALTERNATING + TEMPLATE})
    given = chat("s:Be brief.", "u:Hello")
    engine = load(source)
    with in_litert_lm(engine.path) as phone:
        for runtime in (engine, phone):
            conversation = runtime.conversation(messages=given)
            first = conversation.send("Who?", regex="[0-9]{3}")
            assert first.prompt_ids == reference_prompt(source, chat("u:Be brief.\n\nHello\n\nWho?"))
            assert conversation.messages[:3] == [*given, *chat("u:Who?")]
            second = conversation.send("Why?", regex="[0-9]{3}")
            assert second.stats.cached_tokens >= len(first.prompt_ids)


def test_a_refusal_that_no_arrangement_cures_is_the_templates_own(tmp_path, load):
    template = "{{ raise_exception('no secrets') if 'secret' in messages[-1].content }}" + TEMPLATE
    conversation = load(save_llama(tmp_path / "source", text={"template": template})).conversation(system="Be brief.")
    with pytest.raises(edge.TemplateError, match="refuses these messages: no secrets"):
        conversation.send("a secret")
    assert len(conversation.messages) == 1
