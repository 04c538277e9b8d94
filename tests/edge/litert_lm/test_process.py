"""LiteRT-LM's process: its crashes are errors, and it never outlives its engine."""

import gc
import signal
import subprocess
import sys

import psutil
import pytest

import edge
from tests.support.agreement import DIGITS
from tests.support.checkpoints import TEMPLATE, save_tokenizer
from tests.support.foreign import fixture, repacked
from tests.support.litert_lm import in_litert_lm


def worker_of(engine):
    return psutil.Process(engine._model.process()._child.pid)


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGABRT])
def test_a_crash_is_an_error_and_the_chat_goes_on(engine, phone, number):
    chat = phone.conversation()
    chat.send("Hello", regex=DIGITS)
    stream = chat.stream("Who?", regex=DIGITS)
    worker_of(phone).send_signal(number)
    with pytest.raises(edge.BackendError, match=f"crashed with signal {number.name}"):
        next(stream)
    expected = engine.conversation(messages=chat.messages).send("Why?", regex=DIGITS)
    assert (len(chat.messages), chat.send("Why?", regex=DIGITS).text) == (2, expected.text)


def test_a_template_that_aborts_its_renderer_is_an_error(tmp_path):
    def describe(llm):
        llm.jinja_prompt_template = "{{ [][::-1] }}{{ messages }}"

    path = repacked(fixture("llama-static"), tmp_path / "b.litertlm", llm=describe)
    with in_litert_lm(path) as engine, pytest.raises(edge.BackendError, match="crashed"):
        engine.conversation().send("Hi")


def test_a_failure_gives_its_cause_and_prints_nothing(editable, load, capfd):
    refusal = "{% if 'Hi' in messages[0].content %}{{ raise_exception('Too curt.') }}{% endif %}"
    save_tokenizer(editable, template=refusal + TEMPLATE)
    with in_litert_lm(load(editable).path) as engine, pytest.raises(edge.TemplateError, match="Too curt"):
        engine.conversation().send("Hi")
    assert capfd.readouterr() == ("", "")


def test_the_worker_ends_with_its_engine(bundle):
    engine = in_litert_lm(bundle)
    chat = engine.conversation()
    first = worker_of(engine)
    engine.release()
    assert chat.send("Hi", max_tokens=1).finish_reason == "length"
    second = worker_of(engine)
    engine.close()
    with pytest.raises(edge.UsageError, match="closed"):
        chat.send("Hi")
    third = worker_of(in_litert_lm(bundle))
    gc.collect()
    assert not any(worker.is_running() for worker in (first, second, third))


def test_the_worker_ends_with_a_caller_that_is_killed(bundle):
    script = (
        "import edge, os, sys; engine = edge.Engine(sys.argv[1], runtime='litert-lm');"
        "print(engine._model.process()._child.pid, flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, bundle], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
    _, alive = psutil.wait_procs([worker], timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_without_the_package_the_error_names_the_extra(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "litert_lm", None)
    with pytest.raises(edge.BackendError, match=r"edge-lm\[litert-lm\]"):
        in_litert_lm(bundle)


def test_a_reply_outlasts_a_release(bundle):
    with in_litert_lm(bundle, regex="[0-9]{8}") as engine:
        stream = engine.conversation().stream("Who?")
        engine.release()
        assert stream.reply.text == engine.conversation().send("Who?").text
