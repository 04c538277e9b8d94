"""What a terminal gets, and what is saved when it or a pipe goes away."""

import shutil
import signal
import subprocess
import sys

import pexpect
import pytest
from safetensors.numpy import load_file

import edge
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from edge.cli.main import _edge
from tests.support.command import EDGE, edge_command
from tests.support.paths import FIXTURES
from tests.support.processes import LIMITED
from tests.support.state import assert_as_fresh

SHORT = ("--max-tokens", 4, "--ignore-eos", "--threads", 1)
HOSTILE = "\x1b]0;title\x07\x9b2J"
SPELLED = r"\x1b]0;title\x07\x9b2J"


def spawn(*words):
    return pexpect.spawn(EDGE[0], [*EDGE[1:], *map(str, words)], encoding="utf-8", timeout=60)


def questions(engine, path):
    return [message["content"] for message in engine.restore(path).messages if message["role"] == "user"]


@pytest.fixture
def chat(bundle, monkeypatch):
    """Runs a terminal chat in this process. Each line is typed or, if it is a function, called."""

    def chat(lines, *flags):
        remaining = iter(lines)

        def typed(_prompt):
            for line in remaining:
                if isinstance(line, str):
                    return line
                line()
            raise EOFError

        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        monkeypatch.setattr("builtins.input", typed)
        _edge.main(list(map(str, ["run", bundle, *SHORT, *flags])), standalone_mode=False)

    return chat


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL])
def test_each_finished_turn_outlives_the_process(engine, tmp_path, ending):
    with spawn("run", engine.path, *SHORT, "--save", tmp_path / "a.chat") as terminal:
        for line in ("Who?", "Alice!"):
            terminal.sendline(line)
            terminal.expect_exact("tokens used]")
        terminal.kill(ending)
    assert questions(engine, tmp_path / "a.chat") == ["Who?", "Alice!"]
    assert_as_fresh(engine, engine.restore(tmp_path / "a.chat"))


def test_the_kv_cache_is_written_only_at_the_end(chat, tmp_path):
    path = tmp_path / "a.chat"
    meanwhile = []
    chat(["Who?", lambda: meanwhile.append(load_file(path))], "--save", path)
    assert meanwhile == [{}]
    assert load_file(path)


def test_a_reset_sets_the_earlier_turns_aside(chat, engine, tmp_path, capsys):
    chat(["Who?", "/reset", "/reset", "Alice!", "/reset", "Bob!"], "--save", tmp_path / "a.chat")
    found = {path.name: questions(engine, path) for path in tmp_path.iterdir()}
    assert found == {"a-1.chat": ["Who?"], "a-2.chat": ["Alice!"], "a.chat": ["Bob!"]}
    assert f"in {tmp_path / 'a-1.chat'}" in capsys.readouterr().err


def test_a_chat_with_no_turn_does_not_replace_an_old_one(chat, engine, tmp_path):
    chat(["Who?"], "--save", path := tmp_path / "a.chat")
    chat(["ferry " * 600], "--save", path)
    with pytest.raises(edge.ContextError):
        chat([], "--prompt", "ferry " * 600, "--save", path)
    assert questions(engine, path) == ["Who?"]


def test_a_turn_that_cannot_be_saved_is_reported_and_the_chat_goes_on(chat, engine, tmp_path, capsys):
    path = tmp_path / "a.chat"
    chat([path.mkdir, "Who?", path.rmdir, "Alice!"], "--save", path)
    assert capsys.readouterr().err.count("This turn is not saved") == 1
    assert questions(engine, path) == ["Who?", "Alice!"]


def test_a_closed_pipe_still_saves_the_whole_reply(engine, tmp_path):
    command = map(str, [*EDGE, "run", engine.path, "--prompt", "Who?", *SHORT, "--save", tmp_path / "a.chat"])
    with subprocess.Popen(list(command), stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait() == 1
    expected = engine.conversation()
    expected.send("Who?", max_tokens=4, ignore_eos=True)
    assert engine.restore(tmp_path / "a.chat").messages == expected.messages


def test_the_reply_is_printed_though_the_save_fails(engine, tmp_path):
    words = ["run", engine.path, "--prompt", "Who?", *SHORT, "--json", "--save", tmp_path / "a.chat"]
    command = map(str, [sys.executable, "-c", LIMITED, 4096, "full", *words])
    done = subprocess.run(list(command), capture_output=True, text=True)
    assert done.returncode == 2
    assert '"token_ids"' in done.stdout
    assert "cannot write" in done.stderr


def assert_spelled_out(text):
    assert SPELLED in text
    assert not {"\x07", "\x9b"} & set(text)


def test_a_templates_error_and_a_folders_name_stay_text(editable, tmp_path, home):
    folder = shutil.move(editable, tmp_path / HOSTILE)
    template = "{% if messages[0].content == 'Boo' %}{{ raise_exception('no" + HOSTILE + "') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(template + "{% for m in messages %}{{ m.content }}{% endfor %}")
    with spawn("run", folder, "--prompt", "Boo") as terminal:
        shown = terminal.read()
    assert_spelled_out(shown)
    assert f"Converting {tmp_path / SPELLED}" in shown
    assert f"no{SPELLED}" in shown
    assert_spelled_out(edge_command("cache", "list")[0])
    assert_spelled_out(edge_command("cache", "remove", "--all")[0])


def test_names_inside_a_bundle_stay_text_on_one_line(bundle, tmp_path):
    source = Bundle(bundle)
    parts = [Part(section.kind, bytes(source.view(section)), section.items) for section in source.sections]
    write_bundle(tmp_path / "b.litertlm", [*parts, Part(Kind.DATA, b"data", {"name": f"{HOSTILE}\nforged"})])
    shown = edge_command("inspect", tmp_path / "b.litertlm")[0]
    assert f"{SPELLED.lower()} forged data" in shown


def test_log_records_warnings_and_tracebacks_stay_text():
    program = f"""
import logging, warnings
from edge.cli.main import _prepare_output
_prepare_output()
logging.getLogger("edge").warning("%s", {HOSTILE!r})
logging.getLogger("library").error("failed", exc_info=ValueError({HOSTILE!r}))
warnings.warn({HOSTILE!r})
raise ValueError({HOSTILE!r})
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert_spelled_out(shown)
    assert shown.count(SPELLED) >= 4


@pytest.mark.parametrize("on_terminal", [True, False])
@pytest.mark.parametrize("name", ["run", "transcribe"])
def test_a_models_words_are_untouched_only_in_a_pipe(bundle, monkeypatch, capsys, name, on_terminal):
    text = f"\x1b[31m{HOSTILE}"
    monkeypatch.setattr(edge.Engine, "transcribe", lambda *_, **__: edge.Transcript(text, "en", ()))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: on_terminal)
    rest = {
        "run": ["--prompt", text, "--echo", "--max-tokens", "0"],
        "transcribe": [str(FIXTURES / "gemma4-omni/audio.wav")],
    }
    _edge.main([name, str(bundle), *rest[name]], standalone_mode=False)
    assert capsys.readouterr().out == (rf"\x1b[31m{SPELLED}" if on_terminal else text) + "\n"
