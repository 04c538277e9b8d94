"""What `--backend gpu` says where it cannot run, and the float16 graphs on the CPU. None of this needs a GPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edge
from edge.backends import device, native
from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Section
from edge.bundle.gpu import preferred_activations
from tests.gpu import one_bank
from tests.support.checkpoints import assert_close, random_ids, reference_logits
from tests.support.command import EDGE
from tests.support.families import save_published
from tests.support.multimodal import OMNI
from tests.support.paths import FIXTURES

NO_EXTRA = "import sys; sys.modules['litert_lm'] = None; "


@pytest.mark.skipif(sys.platform in ("darwin", "win32"), reason="only Vulkan's drivers can be hidden")
@pytest.mark.parametrize("preamble", ["", NO_EXTRA], ids=["with the extra", "without"])
def test_with_no_gpu_one_line_says_so(bundle, tmp_path, monkeypatch, preamble):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "OCL_ICD_VENDORS"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    command = [*EDGE[:2], preamble + EDGE[2], "run", bundle, "--prompt", "Hi", "--backend", "gpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert "no usable GPU" in line
    assert "use --backend cpu" in line


def test_composites_are_refused_where_they_would_crash_the_delegate(monkeypatch):
    monkeypatch.setattr(device, "runtime", lambda: device.Runtime(native.Library(), complete=False))
    with pytest.raises(edge.BackendError, match=r"composite ops\. Install edge-lm\[gpu\], or use --backend cpu"):
        edge.Engine(FIXTURES / "llama-static/model.litertlm", backend="gpu")


def test_the_extra_is_passed_over_if_it_lacks_the_c_api_as_on_windows(monkeypatch):
    assert device.runtime.__wrapped__().complete == (sys.platform != "win32")
    monkeypatch.setattr(native, "find_library", lambda *_: Path(np.random.mtrand.__file__))
    assert device.runtime.__wrapped__() == device.Runtime(native.Library(), complete=False)


@pytest.mark.parametrize(
    ("graph", "wish", "precision"),
    [
        (names.DECODER, None, "fp32"),
        (names.DECODER, "fp16", "fp16"),
        (names.VISION_ENCODER, None, "fp32"),
        (names.AUDIO_ENCODER, None, "fp32"),
        (names.VISION_ENCODER, "FLOAT16", "fp16"),
        (names.DECODER, "float32", "fp32"),
        (names.DECODER, "fp32_fp16", "fp32"),
    ],
)
def test_a_graph_gets_float16_only_if_it_asks(graph, wish, precision):
    items = {"model_type": graph} | ({"prefer_activation_type": wish} if wish else {})
    assert preferred_activations(Section(Kind.GRAPH, items, 0, 0)) == precision


def test_attention_that_the_delegate_gets_wrong_is_refused(tmp_path):
    with pytest.raises(edge.BackendError, match=r"grouped heads.*--use_sdpa_composite=False, or use --backend cpu"):
        edge.Engine(one_bank.MAGIC, backend="gpu")
    with pytest.raises(edge.BackendError, match="a mask is added to its scores, so use --backend cpu"):
        edge.Engine(one_bank.rewritten(tmp_path / "b.litertlm", one_bank.with_added_mask), backend="gpu")


def test_a_reply_on_the_cpu_does_not_load_the_library_for_gpus(bundle, monkeypatch):
    monkeypatch.setattr("edge.backends.device.runtime", lambda: pytest.fail("it was loaded"))
    with edge.Engine(bundle, threads=1) as engine:
        assert len(engine.conversation().send("Hi", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_fp16_needs_a_gpu(bundle):
    with pytest.raises(edge.UsageError, match="only a GPU computes in fp16"):
        edge.Engine(bundle, activation_data_type="fp16")


def test_the_converter_refuses_another_precision(checkpoint, load):
    with pytest.raises(edge.UsageError, match="activation_data_type must be one of fp32, fp16"):
        load(checkpoint, activation_data_type="bf16")


def test_only_the_decoder_asks_for_fp16(load):
    bundle = Bundle(load(OMNI, activation_data_type="fp16").path)
    sections = (bundle.require(Kind.GRAPH, name) for name in (names.DECODER, names.VISION_ENCODER))
    assert list(map(preferred_activations, sections)) == ["fp16", "fp32"]


@pytest.mark.parametrize("family", ["Ministral", "Qwen2.5, YaRN", "Gemma 3", "Phi-4-mini"])
def test_the_float16_forms_give_the_logits_of_transformers(tmp_path, load, family):
    source = save_published(tmp_path / "source", family)
    ids = random_ids(200)
    engine = load(source, activation_data_type="fp16")
    for length in (30, 40, 41, 200):
        assert_close(engine.session().logits(ids[:length]), reference_logits(source, ids[:length]))

    # Candidates are decoded by other signatures, which have those forms too.
    prompt = ids[:20]
    replies = engine.session().candidates(
        prompt, 2, max_tokens=8, temperature=1, seed=1, ignore_eos=True, logprobs=True
    )
    assert replies[0].token_ids != replies[1].token_ids
    for reply in replies:
        logits = reference_logits(source, prompt + reply.token_ids[:-1])[-8:]
        logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        assert_close([entry.logprob for entry in reply.logprobs], logprobs[np.arange(8), reply.token_ids])
