"""The attention that LiteRT-LM runs reads only the live part of the cache, and gives the plain form's results."""

import numpy as np
import pytest

import converters
from converters.layers.live_attention import STEP, _Decomposition
from edge.backends import Backend, Graph
from edge.bundle import names
from edge.bundle.container import Bundle
from tests.support.agreement import assert_same_chat, logits_along
from tests.support.checkpoints import assert_close
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees

CONTEXT = 2048
SETTINGS = {"max_position_embeddings": CONTEXT, "num_hidden_layers": 3, "sliding_window": 200}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Two layers that slide, and one that does not."""
    return save_published(tmp_path_factory.mktemp("live") / "source", "Gemma 3", **SETTINGS)


@pytest.fixture(scope="module")
def path(source):
    return converters.convert(source, source.with_name("b.litertlm"), quantize="none", sliding_cache="full")


@pytest.mark.parametrize("context", [CONTEXT, 700, 333, 100])
@pytest.mark.parametrize("lengths", [[127, *[126] * 99], [5, 30, 128, 8, 32]], ids=["at each edge", "of each width"])
def test_the_logits_are_those_of_the_plain_form(path, tmp_path, context, lengths):
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    assert_close(logits_along(seen, context, lengths), logits_along(path, context, lengths))


@pytest.mark.parametrize("context", [CONTEXT, 700])
def test_a_chat_in_litert_lm_passes_the_edges(path, context):
    assert_same_chat(path, ["7" * length for length in (108, 100, 228, 80)], context=context)


@pytest.mark.parametrize(("position", "live"), [(0, range(128)), (128, range(256)), (1000, range(1024))])
def test_the_rest_of_the_cache_is_not_read(path, tmp_path, position, live):
    """A NaN that is read spoils the logits, even where the mask blocks it."""
    graph = Graph(Bundle(as_litert_lm_sees(path, tmp_path / "seen")), names.DECODER, Backend("cpu", 1, None))
    inputs = {name: np.zeros(info.shape, info.dtype) for name, info in graph.signatures[names.DECODE].inputs.items()}
    inputs[names.POSITIONS][:] = position
    for layer in range(3):
        read = live if layer == 2 else live[-3 * STEP :]
        inputs[names.value_cache(layer)][...] = np.nan
        inputs[names.value_cache(layer)][..., read] = 0
    assert np.isfinite(graph.run(names.DECODE, inputs)[names.LOGITS]).all()
    graph.close()


@pytest.mark.parametrize("tokens", [1, 5, 8, 32, 128, 640])
@pytest.mark.parametrize("window", [None, 8, 512, 4096])
def test_no_span_that_is_chosen_passes_the_caches_end(tokens, window):
    shape = _Decomposition(1, 1, 64, tokens, 32_771, window)
    spans = shape._spans()
    for limit in (*range(tokens, 2100), *range(2100, 32_771, 97)):
        for end in range(-(-tokens // STEP) * STEP, limit + 1, STEP):
            live = min(end, shape._reach)
            if live * 100 <= limit * shape._pace.most_percent:
                assert next(span for span in spans if span >= live) <= limit
