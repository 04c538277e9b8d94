"""Calibration on the file of examples that `edge eval` takes."""

import pytest
import transformers

import converters
import edge
from converters.calibration.examples import render_examples
from converters.chat import read_chat
from converters.sources.checkpoint import Checkpoint
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from tests.support.checkpoints import PROSE, save_llama
from tests.support.dialects import OSLO, WEATHER
from tests.support.examples import assistant, user, write_rows


def template_of(source):
    return read_chat(Checkpoint(source, None)).template


def decoder_of(bundle_path):
    """The rest of a bundle records the calibration file's digest."""
    bundle = Bundle(bundle_path)
    return bytes(bundle.stored(bundle.require(Kind.GRAPH, names.DECODER)))


def test_examples_give_the_weights_that_their_text_in_the_template_gives(checkpoint, tmp_path):
    def decoder(file):
        return decoder_of(converters.convert(checkpoint, tmp_path / "b", quantize="int4", calibration=file))

    chats = [[user(PROSE), assistant(f"Zoë {number}")] for number in range(10)]
    texts = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(chats, tokenize=False)
    (tmp_path / "a.txt").write_text("".join(texts), encoding="utf-8")
    cells = "".join(f'"{PROSE}";Zoë {number}\n' for number in range(10))
    (tmp_path / "a.CSV").write_text(f"prompt;completion\n{cells}", encoding="utf-16")
    expected = decoder(tmp_path / "a.txt")
    assert decoder(write_rows(tmp_path / "a.jsonl", *chats)) == expected
    assert decoder(tmp_path / "a.CSV") == expected
    assert decoder(write_rows(tmp_path / "fewer.jsonl", *chats[1:])) != expected


def test_a_row_with_no_system_message_gets_the_bundles_own(checkpoint, tmp_path):
    def decoder(opening, **options):
        chats = [[*opening, user(PROSE), assistant(f"Zoë {number}")] for number in range(10)]
        file = write_rows(tmp_path / "a.jsonl", *chats)
        return decoder_of(converters.convert(checkpoint, tmp_path / "b", quantize="int4", calibration=file, **options))

    assert decoder([], system="Be brief.") == decoder([{"role": "system", "content": "Be brief."}])


def test_tools_and_calls_are_written_as_in_transformers(dialects, tmp_path):
    source, _ = dialects("qwen3")
    chat = [user("Weather?"), assistant("", tool_calls=[{"type": "function", "function": OSLO}])]
    file = write_rows(tmp_path / "a.jsonl", {"messages": chat, "tools": [WEATHER]})
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(chat, [WEATHER], tokenize=False)
    assert render_examples(file, template_of(source)) == [expected]


def test_without_a_template_the_texts_are_joined_and_pictures_are_left_out_with_a_warning(tmp_path, caplog):
    rows = [{"text": "Prose."}, {"prompt": "Two", "completion": " three", "images": ["absent.png"]}]
    assert render_examples(write_rows(tmp_path / "a.jsonl", *rows), None) == ["Prose.\n", "Two three\n"]
    assert "calibration sees no pictures" in caplog.text


def test_a_row_that_the_template_refuses_is_named(tmp_path):
    template = "{% if messages | length > 1 %}{{ raise_exception('too long') }}{% endif %}{{ messages[0].content }}"
    source = save_llama(tmp_path / "source", text={"template": template})
    file = write_rows(tmp_path / "a.jsonl", [user("a")], [user("a"), assistant("b")])
    with pytest.raises(edge.UsageError, match="line 2: the chat template refuses these messages: too long"):
        render_examples(file, template_of(source))


def test_running_text_with_half_of_a_character_is_refused_at_its_line(tmp_path):
    with pytest.raises(edge.UsageError, match=r"line 2: .* is half of a character"):
        render_examples(write_rows(tmp_path / "a.jsonl", {"text": "a"}, '{"text": "\\ud83d"}'), None)
