"""Blocks that were carried over from a GGUF file, with their offsets, on a GPU."""

import pytest

from tests.gpu.compare import last_logits
from tests.gpu.test_weight_cache import scores, two_loads
from tests.support.checkpoints import assert_close, distance

pytestmark = pytest.mark.gpu


def test_a_gpu_computes_with_the_values_of_the_file(save_gguf, convert, pair):
    source = save_gguf(kind="Q4_0")
    cpu, _ = pair(convert(source))
    _, gpu = pair(convert(source, quantize="int4"))
    assert distance(last_logits(gpu), last_logits(cpu)) < 0.05


def test_litert_lm_gives_the_same_scores_at_each_load(save_gguf, convert, tmp_path):
    source = save_gguf(kind="Q4_0")
    first, second = two_loads(convert(source, quantize="int4"), tmp_path)
    assert_close(second, first)
    assert distance(first, scores(convert(source), ":nocache")) < 0.05
