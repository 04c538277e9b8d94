"""In LiteRT-LM a sliding layer keeps a ring, which gives the results of a whole cache or refuses."""

import pytest

import converters
import edge
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.signatures import read_signatures
from tests.support.agreement import assert_same_chat, logits_along
from tests.support.assistants import save_assistant
from tests.support.checkpoints import assert_close, save_tokenizer
from tests.support.dialects import DIALECTS, dialect_tokenizer
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees
from tests.support.gemma4 import E2B
from tests.support.litert_lm import bare_engine, reply_after_rewinding
from tests.support.multimodal import OMNI, picture, save_gemma3, save_gemma4

CONTEXT = 1400
WHOLE = 1409  # the next prime
SETTINGS = {"max_position_embeddings": CONTEXT, "num_hidden_layers": 3, "sliding_window": 128}
LONG_TURNS = ["7" * length for length in (350, 17, 300, 180)]


def convert(source, **options):
    return converters.convert(source, source.with_name("b.litertlm"), quantize="none", context=CONTEXT, **options)


def cache_lengths(path):
    """Of each layer's keys, in LiteRT-LM."""
    bundle = Bundle(as_litert_lm_sees(path, path.with_name("seen")))
    inputs = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))[names.DECODE].inputs
    return [inputs[name].shape[2] for name in map(names.key_cache, range(99)) if name in inputs]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Two layers that slide, and one that does not."""
    return convert(save_published(tmp_path_factory.mktemp("ring") / "source", "Gemma 3", **SETTINGS))


def test_a_ring_holds_the_window_a_prefill_and_room_to_rewind(path):
    assert cache_lengths(path) == [384, 384, WHOLE]
    assert "--sliding-cache full" in edge.inspect(path).litert_lm.notes[0]


@pytest.mark.parametrize("context", [CONTEXT, 700, 100])
@pytest.mark.parametrize("lengths", [[127, *[126] * 99], [5, 30, 128, 8, 32, 129]], ids=["at each edge", "across it"])
def test_the_logits_are_those_of_a_whole_cache(path, tmp_path, context, lengths):
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    assert_close(logits_along(seen, context, lengths), logits_along(path, context, lengths))


def test_a_chat_in_litert_lm_goes_round_the_ring(path):
    assert_same_chat(path, LONG_TURNS)


def test_a_rewind_is_right_or_refused(path):
    with bare_engine(path) as engine:
        expected = reply_after_rewinding(engine, kept=500, dropped=0)
        assert expected
        assert reply_after_rewinding(engine, kept=500, dropped=128) == expected
        with pytest.raises(RuntimeError):
            reply_after_rewinding(engine, kept=500, dropped=300)
        assert reply_after_rewinding(engine, kept=500, dropped=0) == expected


def test_a_model_that_thinks_keeps_the_whole_cache_unless_it_is_told(tmp_path):
    source = save_published(tmp_path / "source", "Gemma 3", **SETTINGS)
    save_tokenizer(source, dialect_tokenizer("qwen3"), DIALECTS["qwen3"].template)
    assert cache_lengths(convert(source)) == [WHOLE] * 3
    assert cache_lengths(convert(source, sliding_cache="ring")) == [384, 384, WHOLE]


def test_where_every_layer_slides_the_first_tells_the_context(tmp_path):
    path = convert(save_published(tmp_path / "source", "Mistral 0.1", **SETTINGS))
    assert cache_lengths(path) == [WHOLE, 384, 384]
    assert_same_chat(path, LONG_TURNS)


BOTH_WAYS = {"text": {"use_bidirectional_attention": "vision"}}
WITH_PICTURES = {
    "Gemma 3": (save_gemma3, (48, 48)),
    "Gemma 4, shared caches": (lambda folder: save_gemma4(folder, **E2B), (108, 84)),
    "Gemma 4, both ways": (lambda folder: save_gemma4(folder, **BOTH_WAYS), (108, 84)),
}


@pytest.mark.parametrize("name", WITH_PICTURES)
def test_pictures_are_seen_alike_in_a_later_lap(tmp_path, name):
    save, size = WITH_PICTURES[name]
    path = convert(save(tmp_path / "source"), sliding_cache="ring")
    assert min(cache_lengths(path)) <= 512
    assert_same_chat(path, ["7" * 400, *([picture(*size, seed=seed), "7" * 9] for seed in range(6))])


def test_the_layers_that_an_assistant_reads_stay_whole(tmp_path):
    assistant = save_assistant(tmp_path / "assistant")
    options = {"quantize": "none", "context": CONTEXT, "drafter": assistant, "sliding_cache": "ring"}
    path = converters.convert(OMNI, tmp_path / "b.litertlm", **options)
    assert sorted(set(cache_lengths(path))) == [384, WHOLE]
    with edge.Engine(path, threads=1) as desktop, edge.Engine(path, runtime="litert-lm", threads=1) as phone:
        digits = set(range(desktop.vocabulary_size)) - set(desktop.tokenize("0123456789"))
        options = {"max_tokens": 60, "suppress_tokens": digits, "frequency_penalty": 0.3, "speculate": "mtp"}
        ours, theirs = (engine.conversation().send("7" * 340, **options).text for engine in (desktop, phone))
    assert theirs == ours
