"""Recurrent layers on a GPU, where calls are padded and the state lies on the device."""

import litert_lm
import pytest

import edge
from edge.executor import Executor, Tree
from tests.gpu.compare import IDS, last_logits
from tests.support.checkpoints import END, EOS, assert_close, distance, random_ids
from tests.support.dialects import save_reciter
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees
from tests.support.litert_lm import bare_engine, reply_after_rewinding

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_published(tmp_path_factory.mktemp("hybrid") / "source", "LFM2", max_position_embeddings=4096)


def test_checkpoints_and_drafts_give_the_logits_of_the_cpu(source, convert, pair):
    cpu, gpu = pair(convert(source))
    expected = cpu.session().logits(IDS)
    executor = Executor(gpu._open().decoder)
    executor.prefill(IDS[:40])
    executor.prefill(IDS[40:90])
    assert executor.reuse(IDS[:60]) == 40
    executor.prefill(IDS[40:60])
    for root, drafts in ((60, IDS[61:63]), (63, [IDS[64], 7, 7])):  # both are padded, and the second is partly wrong
        tree = Tree(IDS[root], [drafts])
        assert_close(executor.verify(tree)[:2], expected[root : root + 2])
        for node in (1, 2) if root == 60 else (1,):
            executor.keep(tree, node)
    assert_close(executor.decode(IDS[65]), expected[65])


@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-4), ("fp16", 0.03)])
def test_litert_lms_signatures_give_the_logits_of_the_cpu(tmp_path, source, convert, precision, most):
    """Past 2,048, float16 no longer counts, and the guard must."""
    path = convert(source, context=2300, activation_data_type=precision)
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    ids = [token or 1 for token in random_ids(2201)]
    with edge.Engine(path, threads=1) as cpu, edge.Engine(seen, backend="gpu", context=2300) as gpu:
        for end in (20, len(ids)):
            assert distance(last_logits(gpu, ids[:end]), last_logits(cpu, ids[:end])) < most


def test_in_litert_lm_a_reply_is_empty_after_a_rewind(source, convert):
    path = convert(source)
    with bare_engine(path) as engine:
        expected = reply_after_rewinding(engine, kept=20, dropped=0)
    with bare_engine(path, backend=litert_lm.Backend.GPU(gpu_decode_steps_per_sync=1)) as engine:
        assert not reply_after_rewinding(engine, kept=20, dropped=5, on_gpu=True)
        assert reply_after_rewinding(engine, kept=20, dropped=0, on_gpu=True)[0] == expected[0]


def test_in_litert_lm_a_thought_is_dropped(tmp_path, convert):
    settings = {"full_attn_idxs": [1], "tie_word_embeddings": False, "vocab_size": 464}
    source = save_reciter(tmp_path / "source", "qwen3.5", ["Yes"], "lfm2", eos_token_id=[END, EOS], **settings)
    backend = litert_lm.Backend.GPU(gpu_decode_steps_per_sync=1)
    with bare_engine(convert(source), backend=backend) as engine, engine.create_conversation() as chat:
        assert [str(chat.send_message(question)) for question in ("Who?", "Why?", "Where?")] == ["Yes"] * 3
