"""Tokens drawn on the GPU, against the CPU's sampler, and the bytes that cross for them."""

import numpy as np
import pytest

import converters
import edge
from edge.backends import DeviceTensor
from edge.decoding.options import Options
from edge.decoding.sampler import Sampler
from edge.executor import DeviceLogits, device_sampler
from edge.executor.device_sampler import DeviceToken
from tests.support.checkpoints import random_ids
from tests.support.foreign import converted, fixture, in_half

pytestmark = pytest.mark.gpu

PROMPT, CONTEXT = random_ids(12), 128
REPLY = {"max_tokens": 21, "ignore_eos": True, "seed": 3}
# For each token: the mask, the position and one draw's settings go up, and that draw's outcome comes down.
UP, DOWN = 4 * CONTEXT + 4 + 20, 16
ON_DEVICE = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 40},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 1, "top_p": 0},
    {"temperature": 2, "top_k": 5, "top_p": 0.6},
    {"temperature": 1, "top_k": 100_000, "min_p": 0.05, "top_p": 0.9},
    {"temperature": 1e-20},
]


@pytest.fixture(scope="module")
def engines(checkpoint, tmp_path_factory):
    path = converters.convert(checkpoint, tmp_path_factory.mktemp("sampling") / "float.litertlm", quantize="none")
    with edge.Engine(path, context=CONTEXT) as cpu, edge.Engine(path, context=CONTEXT, backend="gpu") as gpu:
        yield cpu, gpu


def on_device(logits):
    tensor = DeviceTensor((1, 1, len(logits)), "float32")
    tensor.write(logits[None, None])
    return DeviceLogits(tensor, DeviceToken())


@pytest.mark.parametrize("options", ON_DEVICE, ids=str)
def test_a_seed_gives_the_reply_of_the_cpu_and_no_logits_cross(engines, options):
    expected, reply = (engine.session().generate(PROMPT, **REPLY, **options) for engine in engines)
    assert reply.token_ids == expected.token_ids
    draws = reply.stats.decode_bytes_from_gpu / DOWN
    assert 20 <= draws <= (200 if "top_p" in options else 20)
    assert reply.stats.decode_bytes_to_gpu == 20 * UP + 20 * (draws - 20)  # the token itself is never sent
    assert (expected.stats.decode_bytes_to_gpu, expected.stats.decode_bytes_from_gpu) == (0, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": True},
        {"repetition_penalty": 1.5},
        {"logit_bias": {9: 2}},
        {"min_tokens": 3},
        {"regex": "[a-z ]{99}"},
    ],
    ids=str,
)
def test_an_option_that_needs_the_logits_gets_them(engines, options):
    expected, reply = (engine.session().generate(PROMPT, temperature=1, **REPLY, **options) for engine in engines)
    assert reply.token_ids == expected.token_ids
    assert reply.stats.decode_bytes_from_gpu == reply.stats.decode_tokens * 4 * engines[1].vocabulary_size > 0


def test_a_drawn_token_that_is_not_fed_does_not_take_the_place_of_another(engines):
    found = []
    for engine in engines:
        session = engine.session()
        session.generate(PROMPT, max_tokens=3, ignore_eos=True)
        session.rewind(len(PROMPT))
        found.append(session.generate([30], temperature=1, **REPLY).token_ids)
    assert found[0] == found[1]


@pytest.mark.parametrize("size", [300, 1537, 49_152])
@pytest.mark.parametrize("options", ON_DEVICE, ids=str)
def test_each_draw_is_that_of_the_cpu(size, options):
    logits = (4 * np.random.default_rng(size).standard_normal(size)).astype(np.float32)
    logits[[0, 17]] = np.sort(logits)[[-5, -1]]  # ties, at top-k's edge and for the best
    kept = on_device(logits)
    for seed in range(12):
        sampler = Sampler(Options(seed=seed, **options), [1])
        assert sampler.sample_on_device(kept) == sampler.sample(logits)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("options", ON_DEVICE[:3], ids=str)
def test_logits_that_are_not_numbers_are_left_to_the_host(fault, options):
    logits = np.zeros(300, np.float32)
    logits[77] = fault
    assert Sampler(Options(**options), [1]).sample_on_device(on_device(logits)) is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["llama-static", "gemma4-ple"], ids=["ids", "embeddings"])
def test_googles_exports_draw_from_their_own_logits(pair, name, precision):
    _, gpu = pair(fixture(name), activation_data_type=precision)
    options = {"temperature": 1, "top_k": 20, "top_p": 0.9} | REPLY
    drawn, read = (gpu.session().generate(PROMPT, logprobs=logprobs, **options) for logprobs in (False, True))
    assert drawn.token_ids == read.token_ids
    assert drawn.stats.decode_bytes_from_gpu < read.stats.decode_bytes_from_gpu / 50


def test_float16_logits_are_drawn_from(checkpoint, tmp_path, monkeypatch, pair):
    _, gpu = pair(converted(monkeypatch, checkpoint, tmp_path / "half.litertlm", in_half("logits"), context=CONTEXT))
    drawn, read = (gpu.session().generate(PROMPT, temperature=1, logprobs=each, **REPLY) for each in (False, True))
    assert (drawn.token_ids, drawn.stats.decode_bytes_from_gpu) == (read.token_ids, 20 * DOWN)


@pytest.mark.usefixtures("without_the_extra")
def test_it_needs_only_ai_edge_litert(checkpoint, convert, pair):
    options = {"temperature": 1, "top_k": 9} | REPLY
    expected, reply = (engine.session().generate(PROMPT, **options) for engine in pair(convert(checkpoint)))
    assert (reply.token_ids, reply.stats.decode_bytes_from_gpu) == (expected.token_ids, 20 * DOWN)


def test_a_gpu_that_cannot_run_the_sampler_leaves_it_to_the_cpu(engines, monkeypatch, caplog, request):
    def refuse(*_):
        raise edge.BackendError("no kernel")

    request.addfinalizer(device_sampler._compile.cache_clear)
    device_sampler._compile.cache_clear()
    monkeypatch.setattr(device_sampler, "GpuModel", refuse)
    expected, reply = (engine.session().generate(PROMPT, **REPLY) for engine in engines)
    assert reply.token_ids == expected.token_ids
    assert caplog.text.count("tokens are chosen on the CPU") == 1
