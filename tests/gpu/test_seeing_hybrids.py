"""LFM2-VL and Qwen3.5 with pictures on a GPU, which cannot resize their graphs."""

import pytest

from tests.support.checkpoints import assert_close
from tests.support.litert_lm import in_litert_lm, on_litert_lms_gpu
from tests.support.multimodal import all_logprobs, ask, picture
from tests.support.seeing_hybrids import save_lfm2_vl, save_qwen3_5_vl

pytestmark = pytest.mark.gpu


# Only Qwen3.5's decoder does anything for a picture that it does not do for text.
@pytest.mark.parametrize(
    ("save", "decoder"), [(save_lfm2_vl, "cpu"), (save_qwen3_5_vl, "gpu")], ids=["LFM2-VL", "Qwen3.5"]
)
def test_pictures_give_the_logits_of_the_cpu_and_its_first_token_in_litert_lm(save, decoder, tmp_path, convert, pair):
    path = convert(save(tmp_path / "source"), context=512)
    content = [picture(), picture(150, 200, seed=1), "Who is there?"]
    on_gpu = {"backend": decoder, "vision_backend": "gpu"}
    cpu, gpu = (all_logprobs(ask(engine.conversation(), content)) for engine in pair(path, **on_gpu))
    assert_close(gpu, cpu)

    found = []
    load_for_gpu = on_litert_lms_gpu if decoder == "gpu" else in_litert_lm
    for load, vision_backend in [(in_litert_lm, "cpu"), (load_for_gpu, "gpu")]:
        with load(path, vision_backend=vision_backend, regex="[0-9a-z]", max_tokens=1) as engine:
            replies = [engine.conversation().send([picture(200, 60 * seed, seed), "?"]) for seed in range(1, 5)]
        found.append([(reply.text, reply.stats.prefill_tokens) for reply in replies])
    assert found[0] == found[1]
