"""edge-lm and LiteRT-LM on emulated arm64 cores, against this machine. `make test-arm` runs it."""

import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import converters
import edge
from tests.arm.work import scores_in_litert_lm
from tests.support import jobs, long_chats
from tests.support.cases import CASES, converted
from tests.support.checkpoints import PROSE, assert_close
from tests.support.command import EDGE
from tests.support.released import SMALL

HERE = Path(__file__).parent
# XNNPACK has other kernels for each: plain NEON, the dot product, and i8mm.
CORES = ["cortex-a53", "cortex-a76", "neoverse-v1"]
PHONE = "cortex-a76"
RASPBERRY_PI_4 = "cortex-a72"
# The families use the same kernels, so the other cores get only those cases that differ most.
ON_EVERY_CORE = ["adapter inputs", "int8 cache", "Qwen3", "Gemma 4", "Whisper"]
RUNS = [(case, core) for case in CASES for core in CORES if core == PHONE or case in ON_EVERY_CORE]
KINDS = ["none", "int8", "int4"]
BATCHED = {"Qwen3": "text", "Gemma 4": "text", "adapter inputs": "adapted"}
WIDTHS = [1, 2, 8, 24]
# A form of the decoder, and whether YNNPACK runs it.
CHATS = [(form, True) for form in ("spans, and overlapping sections", "rings", "sliding spans", "int8 cache", "int4")]
CHATS += [(form, False) for form in long_chats.EXACT | long_chats.ROUNDED]
SCORED_FORMS = ["int8 cache", "int4"]  # they round the model that "rings" has in float
SCORED = (long_chats.MESSAGES[1], long_chats.MESSAGES[4])  # a prompt, and the text after it


def emulate(core, folder, *arguments):
    environment = os.environ | {"QEMU_CPU": core, "EDGE_HOME": str(folder / "home")}
    command = [HERE / "python", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def work(core, folder, calls):
    """`calls` maps keys to a function of work.py and its arguments. Gives the result for each key."""
    (folder / "calls").write_bytes(pickle.dumps(calls))
    done = emulate(core, folder, HERE / "work.py", folder / "calls", folder / "results")
    assert done.returncode == 0, done.stderr[-3000:]
    return pickle.loads((folder / "results").read_bytes())


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts `work` in the background, and gives its future."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield lambda core, calls: pool.submit(work, core, tmp_path_factory.mktemp(core), calls)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    return {form: long_chats.convert_form(form, tmp_path_factory.mktemp("form")) for form in dict(CHATS)}


@pytest.fixture(scope="module", autouse=True)
def chats(forms, start):
    """They begin first, and go on beside the tests that keep only one core busy."""
    started = {}
    for form, ynnpack in CHATS:
        settings = {"enable_ynnpack": ynnpack}
        calls = {"chat": ("chat_in_litert_lm", (forms[form], long_chats.MESSAGES, settings))}
        if form in SCORED_FORMS:
            calls["scores"] = ("scores_in_litert_lm", (forms[form], *SCORED, settings))
        started[form, ynnpack] = start(PHONE, calls)
    return started


def test_smollm2_answers_as_on_x86(tmp_path):
    bundle = converters.convert(SMALL, tmp_path / "smol.litertlm", context=256)
    question = "Repeat exactly: Zoé a mangé une crème brûlée."
    with edge.Engine(bundle) as engine:
        expected = engine.conversation().send(question, temperature=0, max_tokens=14).text
    text, _, _ = work(PHONE, tmp_path, {"reply": ("reply", (bundle, question, {"max_tokens": 14}))})["reply"]
    assert text == expected
    assert "Zoé" in text


def test_a_conversion_on_arm_gives_the_same_model(checkpoint, bundle, tmp_path):
    made = tmp_path / "arm.litertlm"
    done = emulate(PHONE, tmp_path, *EDGE[1:], "convert", checkpoint, "-o", made)
    assert done.returncode == 0, done.stderr
    expected = jobs.run("text", converters.convert(checkpoint, tmp_path / "x86.litertlm"), "cpu")
    rounding = np.std(expected - jobs.run("text", bundle, "cpu"))
    assert np.std(jobs.run("text", made, "cpu") - expected) < rounding


@pytest.mark.parametrize("flag", ["--backend=gpu", "--runtime=litert-lm"])
def test_a_raspberry_pi_4_is_told_what_it_lacks(bundle, tmp_path, flag):
    done = emulate(RASPBERRY_PI_4, tmp_path, *EDGE[1:], "run", bundle, flag, "--prompt", "Who?")
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("\n") == 1
    assert "built for newer processors" in done.stderr


@pytest.fixture(scope="module")
def tiny_jobs(tmp_path_factory):
    """The job and the bundle, by case, job and kind of weights."""
    found = {}
    for case in CASES:
        names, bundles = converted(case, tmp_path_factory.mktemp("case"), *KINDS)
        for kind, bundle in zip(KINDS, bundles, strict=True):
            found |= {(case, job, kind): (job, bundle) for job in names}
    return found


@pytest.fixture(scope="module")
def on_x86(tiny_jobs):
    return {key: jobs.run(job, bundle, "cpu", threads=1) for key, (job, bundle) in tiny_jobs.items()}


@pytest.fixture(scope="module")
def on_arm(tiny_jobs, start):
    """Each core's results. There is a process for each kind of weights, which spreads the work evenly."""
    runs = {(core, kind): start(core, calls_for(core, kind, tiny_jobs)) for core in CORES for kind in KINDS}
    found = {core: {} for core in CORES}
    for (core, _), future in runs.items():
        found[core] |= future.result()
    return found


def calls_for(core, kind, tiny_jobs):
    chosen = [key for key in tiny_jobs if key[-1] == kind and (key[0], core) in RUNS]
    calls = {key: ("logits", tiny_jobs[key]) for key in chosen}
    _, bundle = tiny_jobs["Qwen3", "text", kind]
    calls["widths", kind] = ("logits_by_width", (bundle, WIDTHS))
    for case, job in BATCHED.items():
        calls["batch", case, kind] = ("logits_in_a_batch", (tiny_jobs[case, job, kind][1], job == "adapted"))
    if kind == "none":
        for speculate in ("auto", "ngram"):
            options = {"speculate": speculate, "max_tokens": 40, "ignore_eos": True}
            calls["reply", speculate] = ("reply", (bundle, PROSE, options))
    return calls


def assert_same_ids_but_for_ties(found, expected, margin):
    """Where x86 chooses another token, it prefers its own by no more than `margin`."""
    found = found.reshape(-1, found.shape[-1])
    expected = expected.reshape(found.shape)
    chosen = expected[np.arange(len(found)), found.argmax(-1)]
    assert (expected.max(-1) - chosen).max() <= margin


@pytest.mark.parametrize(("case", "core"), RUNS)
def test_float_gives_the_ids_of_x86(on_arm, on_x86, case, core):
    for job in CASES[case][2]:
        found = on_arm[core][case, job, "none"]
        expected = on_x86[case, job, "none"]
        assert_same_ids_but_for_ties(found, expected, margin=0)
        if case != "int8 cache":  # which rounds, also under float weights
            assert_close(found, expected)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(("case", "core"), RUNS)
def test_integers_differ_from_x86_by_less_than_they_differ_from_float(on_arm, on_x86, case, kind, core):
    """A last bit can round an activation the other way, and a random model has many near ties for that to turn."""
    for job in CASES[case][2]:
        found = on_arm[core][case, job, kind]
        expected = on_x86[case, job, kind]
        rounding = np.std(expected - on_x86[case, job, "none"])
        assert np.std(found - expected) < rounding < np.std(expected)
        assert_same_ids_but_for_ties(found, expected, margin=4 * rounding)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("kind", KINDS)
def test_calls_of_several_tokens_give_the_same_bits(on_arm, kind, core):
    _, pair, *wider = on_arm[core]["widths", kind]
    for logits in wider:
        np.testing.assert_array_equal(logits, pair)


@pytest.mark.parametrize("core", CORES)
def test_a_call_of_one_token_differs_only_by_rounding(on_arm, core):
    single, pair, *_ = on_arm[core]["widths", "none"]
    assert_close(single, pair)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", BATCHED)
def test_a_sequence_gets_the_same_bits_in_a_batch_as_alone(on_arm, case, kind, core):
    batched, alone, calls = on_arm[core]["batch", case, kind]
    np.testing.assert_array_equal(batched, alone)
    assert calls == (3 if kind == "none" else 1)


@pytest.mark.parametrize("core", CORES)
def test_only_a_named_drafter_drafts(on_arm, core):
    _, plain, drafted_by_default = on_arm[core]["reply", "auto"]
    _, speculated, drafted = on_arm[core]["reply", "ngram"]
    assert drafted_by_default == 0
    assert drafted > 0
    assert speculated == plain


@pytest.mark.parametrize(("form", "ynnpack"), CHATS)
def test_litert_lm_chats_as_on_the_desktop(forms, chats, form, ynnpack):
    long_chats.assert_like_the_desktop(form, forms[form], chats[form, ynnpack].result()["chat"])


@pytest.mark.parametrize("ynnpack", [True, False])
@pytest.mark.parametrize("form", SCORED_FORMS)
def test_litert_lm_differs_from_the_desktop_by_less_than_from_float(forms, chats, form, ynnpack):
    """A chat's replies cannot tell a near tie from a wrong kernel. Its scores can."""
    expected = scores_in_litert_lm(forms[form], *SCORED, {})
    rounding = np.std(expected - scores_in_litert_lm(forms["rings"], *SCORED, {}))
    found = chats[form, ynnpack].result()["scores"]
    assert np.std(found - expected) < rounding < np.std(expected)
