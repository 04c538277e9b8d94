"""Mamba-2 and gated delta layers on a GPU, which broadcasts less than a CPU does."""

import pytest

import edge
from tests.gpu.compare import last_logits
from tests.support.checkpoints import PROSE, assert_close
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees
from tests.support.litert_lm import in_litert_lm, on_litert_lms_gpu

pytestmark = pytest.mark.gpu

FAMILIES = ["Granite 4 H", "Qwen3.5"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_signatures_of_both_runtimes_give_the_logits_of_the_cpu(family, tmp_path, convert, pair):
    path = convert(save_published(tmp_path / "source", family))
    cpu, gpu = pair(path)
    expected = last_logits(cpu)
    assert_close(last_logits(gpu), expected)
    with edge.Engine(as_litert_lm_sees(path, tmp_path / "seen.litertlm"), backend="gpu") as seen:
        assert_close(last_logits(seen), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_litert_lm_chooses_the_first_token_of_the_cpu(family, tmp_path, convert):
    """Only the first, which takes a prefill and a decode step: the later ones meet its data race."""
    path = convert(save_published(tmp_path / "source", family))
    questions = [PROSE[:length] for length in range(10, 200, 25)]
    found = []
    for load in (in_litert_lm, on_litert_lms_gpu):
        with load(path) as engine:
            found.append([engine.conversation().send(question, max_tokens=1).text for question in questions])
    assert found[0] == found[1]
    assert len(set(found[0])) > 1
