"""What a bundle makes up for in LiteRT-LM also works on its GPU backend."""

import litert_lm
import pytest

import edge
from tests.gpu.compare import last_logits
from tests.support.agreement import DIGITS
from tests.support.checkpoints import assert_close, distance, random_ids
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees
from tests.support.gemma3n import save_gemma3n
from tests.support.litert_lm import bare_engine, in_litert_lm, on_litert_lms_gpu, reply_after_rewinding
from tests.support.multimodal import OMNI, clip, picture, save_idefics3

pytestmark = pytest.mark.gpu


def test_the_encoder_cuts_the_same_tiles(tmp_path, convert):
    path = convert(save_idefics3(tmp_path / "source"), context=512)
    found = []
    for backend in ("cpu", "gpu"):
        with in_litert_lm(path, vision_backend=backend, regex="[0-9]{16}") as engine:
            replies = [engine.conversation().send([picture(*size), "Who?"]) for size in [(96, 96), (50, 160)]]
        found.append([(reply.text, reply.stats.prefill_tokens) for reply in replies])
    assert found[0] == found[1]


@pytest.mark.parametrize("family", ["Gemma 4", "Gemma 3n"])
def test_the_audio_adapter_takes_the_buffers_of_an_encoder_on_the_gpu(tmp_path, convert, family):
    path = convert(OMNI if family == "Gemma 4" else save_gemma3n(tmp_path), context=512)
    found = []
    for backend in ("cpu", "gpu"):
        with in_litert_lm(path, audio_backend=backend, regex="[0-9]{32}", frequency_penalty=0.3) as engine:
            found.append([engine.conversation().send([clip(samples)]).text for samples in (3000, 40_000)])
    assert found[0] == found[1]
    assert len(set(found[0])) == 2


@pytest.mark.parametrize(("name", "context"), [("Llama 3.2", 512), ("Gemma 3", 300)])
def test_attention_that_stops_at_the_live_length_gives_the_logits_of_the_cpu(tmp_path, convert, name, context):
    """edge-lm drives the same delegate here, since it gives logits, and LiteRT-LM races on long prompts."""
    path = convert(save_published(tmp_path / "source", name), context=512)
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    ids = random_ids(context - 1)
    with edge.Engine(path, threads=1) as cpu, edge.Engine(seen, backend="gpu", context=context) as gpu:
        for end in (20, 130, 258, context - 1):
            assert_close(last_logits(gpu, ids[:end]), last_logits(cpu, ids[:end]))


def test_the_live_length_is_exact_in_float16(tmp_path, convert):
    """Past 2,048, float16 no longer counts."""
    source = save_published(tmp_path / "source", "Llama 3.2", num_hidden_layers=2, max_position_embeddings=4096)
    path = convert(source, context=2500, activation_data_type="fp16")
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    ids = random_ids(2400)
    with edge.Engine(path, threads=1) as cpu, edge.Engine(seen, backend="gpu", context=2500) as gpu:
        assert distance(last_logits(gpu, ids), last_logits(cpu, ids)) < 0.03


def test_a_second_turn_reads_the_token_that_ended_the_first(convert):
    """The first reply is the end token alone, and the second is one digit."""
    path = convert(OMNI)
    with edge.Engine(path, threads=1) as desktop, on_litert_lms_gpu(path) as phone:
        every_token = set(range(desktop.vocabulary_size))
        ending = {"suppress_tokens": every_token - set(desktop.tokenize("<turn|>"))}
        one_digit = {"suppress_tokens": every_token - set(desktop.tokenize(DIGITS)), "max_tokens": 1}

        def last_reply(engine, question):
            chat = engine.conversation()
            chat.send(question, **ending)
            return chat.send("", **one_digit).text

        ours, theirs = ([last_reply(engine, "?" * count) for count in range(1, 13)] for engine in (desktop, phone))
    assert ours == theirs
    assert len(set(ours)) > 1


@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-4), ("fp16", 0.03)])
def test_a_ring_gives_the_logits_of_the_cpu(tmp_path, convert, precision, most):
    source = save_published(tmp_path / "source", "Gemma 3", num_hidden_layers=3, max_position_embeddings=4096)
    path = convert(source, context=2300, activation_data_type=precision)
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    ids = random_ids(2200)
    with edge.Engine(path, threads=1) as cpu, edge.Engine(seen, backend="gpu", context=2300) as gpu:
        for end in (20, 386, len(ids)):
            assert distance(last_logits(gpu, ids[:end]), last_logits(cpu, ids[:end])) < most


def test_a_reply_is_empty_after_a_rewind_past_the_ring(tmp_path, convert):
    source = save_published(tmp_path / "source", "Gemma 3", num_hidden_layers=3, max_position_embeddings=1024)
    with bare_engine(convert(source, context=1024), backend=litert_lm.Backend.GPU()) as engine:
        assert reply_after_rewinding(engine, kept=360, dropped=100, on_gpu=True)
        assert not reply_after_rewinding(engine, kept=360, dropped=480, on_gpu=True)
