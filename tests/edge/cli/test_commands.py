"""The commands, as a shell runs them."""

import json
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

import converters
from tests.support.checkpoints import edit_json, save_llama
from tests.support.command import EDGE, edge_command, edge_json

SHORT = ("--max-tokens", 8, "--ignore-eos")


def test_run_prints_the_reply_and_nothing_else(bundle, engine, home):
    reply = engine.conversation(system="Be brief.").send("Alice?", max_tokens=8, ignore_eos=True)
    assert edge_command("run", bundle, "--prompt", "Alice?", "--system", "Be brief.", *SHORT) == (reply.text + "\n", "")


def test_run_json_has_the_reply_that_the_library_gives(bundle, engine):
    flags = ["--temperature", 1, "--seed", 3, "--top-k", 9, "--logit-bias", "80=2.5", "--stop", "zzz", "--logprobs"]
    result = edge_json("run", bundle, "--raw", "--prompt", "the ferry", *flags, *SHORT)
    options = {"temperature": 1, "seed": 3, "top_k": 9, "logit_bias": {80: 2.5}, "max_tokens": 8, "ignore_eos": True}
    reply = engine.session().generate("the ferry", **options)
    for key in ("text", "prompt_ids", "token_ids", "finish_reason"):
        assert result[key] == getattr(reply, key)
    assert len(result["logprobs"]) == 8
    assert min(result["stats"]["prefill_tok_s"], result["stats"]["decode_tok_s"]) > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_is_the_prompt_however_it_was_saved(bundle, engine, encoding):
    result = edge_json("run", bundle, "--raw", *SHORT, piped="Café\r\nferry\r\n".encode(encoding))
    assert result["prompt_ids"] == engine.tokenize("Café\nferry")


def test_piped_output_is_utf_8_in_any_locale(bundle, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert edge_command("run", bundle, "--echo", "--max-tokens", 0, piped="Café 世界".encode())[0] == "Café 世界\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be"])
def test_a_schema_holds_however_and_wherever_it_was_saved(bundle, tmp_path, encoding):
    (path := tmp_path / "mon schéma [模式].json").write_bytes('{\r\n  "const": "été"\r\n}\r\n'.encode(encoding))
    assert edge_json("run", bundle, "--prompt", "a", "--json-schema", path)["text"] == '"été"'


def test_text_in_a_code_page_is_refused(bundle):
    assert "save it as UTF-8" in edge_command("run", bundle, piped="Café?".encode("cp1252"), status=2)[1]


def test_verbose_shows_litert_and_stats_show_the_speed(bundle):
    _, errors = edge_command("run", bundle, "--prompt", "a", "--verbose", "--stats", *SHORT)
    assert "XNNPACK" in errors
    assert "First token in" in errors


def test_convert_then_inspect(checkpoint, tmp_path):
    path = tmp_path / "my model.litertlm"
    output, errors = edge_command("convert", checkpoint, "-o", path, "--quantize", "int4", "--context", 256)
    assert (str(path) in output, "Converting" in errors) == (True, True)
    assert (
        path.read_bytes() == converters.convert(checkpoint, tmp_path / "b", quantize="int4", context=256).read_bytes()
    )
    facts = edge_json("inspect", path)
    assert (facts["family"], facts["quantization"], facts["context"]) == ("llama", "int4", 256)
    assert facts["sections"][-1]["signatures"]["decode"]["outputs"]["logits"]["shape"] == [1, 1, 448]
    assert "prefill_128: input_pos [128], mask [1, 1, 128, 257], tokens [1, 128]" in edge_command("inspect", path)[0]


def test_bench_runs_the_tokens_that_it_is_asked_to(bundle):
    result = edge_json("bench", bundle, "-p", 100, "-d", 7, "--threads", 1)
    assert (result["prefill_tokens"], result["decode_tokens"], result["threads"]) == (100, 7, 1)
    assert min(result["prefill_tok_s"], result["decode_tok_s"]) > 0
    assert "tokens/s over 64 tokens" in edge_command("bench", bundle)[0]


def test_bench_reports_the_bytes_of_a_step_and_the_time_in_each_operator(bundle):
    result = edge_json("bench", bundle, "-p", 100, "-d", 8, "--profile")
    weights = 4 * (2 * (128 * 64 + 64 * 64 + 3 * 160 * 64) + 448 * 64)  # the layers' and the head's, in float32
    assert 1e9 * result["bandwidth_gb_s"] / result["decode_tok_s"] == pytest.approx(weights + 104 * 512)
    assert result["bandwidth_limit_gb_s"] > 0
    assert result["profile"]["prefill"]["fully connected"] > 0
    assert "between operators" in edge_command("bench", bundle, "--profile")[0]


def test_cache_lists_and_removes_only_its_own_files(editable, bundle, home):
    assert "Converting" in edge_command("run", editable, "--prompt", "a", *SHORT)[1]
    assert edge_command("run", editable, "--prompt", "a", *SHORT)[1] == ""
    edge_command("run", bundle, "--prompt", "a", *SHORT)
    assert str(editable) in edge_command("cache", "list")[0]
    edge_command("cache", "remove", editable)
    assert [entry["source"] for entry in edge_json("cache", "list")["entries"]] == [str(bundle)]
    (home / "mine.litertlm").touch()
    edge_command("cache", "remove", "--all")
    assert [path.name for path in home.iterdir()] == ["mine.litertlm"]
    assert bundle.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.litertlm", "--prompt", "a"], "missing.litertlm does not exist"),
        (["run", "BUNDLE"], "piped input is empty"),
        (["run", "BUNDLE", "--prompt", "a", "--top-p", "7"], "top_p must be from 0 to 1"),
        (["run", "BUNDLE", "--prompt", "a", "--threads", "0"], "threads"),
        (["run", "BUNDLE", "--prompt", "a", "--logit-bias", "x"], "ID=BIAS"),
        (["run", "BUNDLE", "--prompt", "a", "--raw", "--system", "b"], "--raw"),
        (["run", "BUNDLE", "--prompt", "ferry " * 600], "context holds 512"),
        (["run", "BUNDLE", "--colour"], "--colour"),
        (["convert", "BUNDLE", "-o", "x"], "is a file"),
        (["run", "m" * 300, "--prompt", "a"], "too long"),
        (["convert", "m" * 300, "-o", "x"], "too long"),
        (["run", "~nouser/x", "--prompt", "a"], "home folder in ~nouser/x"),
        (["convert", "~nouser/x", "-o", "x"], "home folder in ~nouser/x"),
        (["convert", "BUNDLE", "-o", "~nouser/y"], "home folder in ~nouser/y"),
        (["cache", "remove", "~nouser/z"], "home folder in ~nouser/z"),
        (["bench", "BUNDLE", "-p", "500"], "lower -p or -d"),
        (["cache", "remove", "owner/none"], "nothing for owner/none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line_and_status_2(bundle, arguments, cause):
    output, errors = edge_command(*(bundle if word == "BUNDLE" else word for word in arguments), status=2)
    assert (output, errors.count("\n")) == ("", 1)
    assert cause in errors


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        pytest.param(
            "--prompt a >/dev/full",
            "cannot write the output: No space left",
            marks=pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full"),
        ),
        ("--prompt a >&-", "standard output is closed"),
        ("<&-", "standard input is closed"),
    ],
)
def test_an_unusable_stream_gets_one_line_and_status_2(bundle, rest, cause):
    command = ["sh", "-c", f'"$@" {rest}', "sh", *EDGE, "run", bundle, "--max-tokens", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (2, 1, True)


def test_with_standard_error_closed_progress_stays_out_of_the_results(checkpoint, home):
    output = subprocess.check_output(["sh", "-c", '"$@" 2>&-', "sh", *EDGE, "inspect", checkpoint, "--json"])
    assert json.loads(output)["family"] == "llama"


def test_flags_that_have_no_effect_get_a_warning(bundle, editable, tmp_path):
    flags = ("--prompt", "a", "--top-k", 5, "--seed", 0, "--logprobs", *SHORT)
    first, second = edge_command("run", bundle, *flags)[1].splitlines()
    assert ("--top-k, --seed" in first, "--temperature" in first) == (True, True)
    assert ("--logprobs" in second, "--json" in second) == (True, True)
    assert edge_command("run", bundle, *flags, "--json", "--temperature", 1)[1] == ""
    edit_json(editable / "generation_config.json", do_sample=True)
    sampled = converters.convert(editable, tmp_path / "sampled.litertlm")
    assert edge_command("run", sampled, *flags, "--json")[1] == ""
    assert "--top-k" in edge_command("run", sampled, *flags, "--json", "--temperature", 0)[1]


def test_a_closed_pipe_ends_the_command_quietly(bundle):
    command = [*EDGE, "run", bundle, "--prompt", "a", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_converting_and_running_import_no_framework(checkpoint, home):
    program = (
        f"import sys, edge; edge.Engine({str(checkpoint)!r}).conversation().send('a', max_tokens=1);"
        "print({'torch', 'transformers', 'tensorflow', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_in_a_terminal_ctrl_c_stops_the_reply_and_the_chat_goes_on(tmp_path, load):
    engine = load(save_llama(tmp_path / "source", max_position_embeddings=1 << 20), context=1 << 20)
    (word,) = engine.tokenize(" the")
    arguments = [*EDGE[1:], "run", str(engine.path), "--ignore-eos", "--logit-bias", f"{word}=99"]
    with pexpect.spawn(EDGE[0], arguments, encoding="utf-8", timeout=60) as terminal:
        for lines in (["Who is\\", "there?"], ["Alice?"]):
            terminal.expect_exact("> ")
            for line in lines:
                terminal.sendline(line)
            terminal.expect_exact(" the the")
            terminal.sendintr()
            terminal.expect_exact("[stopped")
        for line, answer in [("/stats", r"\([1-9]\d+ cached\)"), ("/reset", "empty again"), ("/oops", "not a command")]:
            terminal.sendline(line)
            terminal.expect(answer)
        terminal.expect_exact("> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
