"""The cache that `odml.cache_update` writes in place, against Google's unchanged export on the CPU."""

import pytest
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import StateBuffer

import edge
from edge.bundle.gpu import Needs
from edge.executor import Executor
from tests.gpu import one_bank
from tests.gpu.compare import IDS, last_logits
from tests.support.checkpoints import assert_close, distance
from tests.support.foreign import repacked
from tests.support.gpu import in_a_process

pytestmark = pytest.mark.gpu

QUESTIONS = ["Who is there?", "the wet street", "A small train leaves the station at seven and climbs slowly " * 2]
OFFICIAL_FIRST_TOKENS = """
import litert_lm
from tests.support.litert_lm import bare_engine
path, questions = arguments
result, backend = [], litert_lm.Backend.GPU(gpu_decode_steps_per_sync=1)
with bare_engine(path, backend=backend, activation_data_type=litert_lm.ActivationDataType.FLOAT32) as engine:
    for question in questions:
        with engine.create_conversation(max_output_tokens=1) as chat:
            result.append(chat.send_message(question)["content"][0]["text"])
"""


@pytest.fixture(scope="module")
def cpu():
    with edge.Engine(one_bank.MAGIC, threads=1, prefix_cache_mb=0) as engine:
        yield engine


def on_gpu(path, precision="fp32"):
    return edge.Engine(path, backend="gpu", activation_data_type=precision, prefix_cache_mb=0)


def first_tokens(engine):
    return [engine.conversation().send(question, max_tokens=1).text for question in QUESTIONS]


@pytest.mark.parametrize("attention", [one_bank.ungrouped, one_bank.two_products])
class TestSoundKernels:
    @pytest.fixture
    def path(self, tmp_path, attention):
        return one_bank.rewritten(tmp_path / "b.litertlm", attention)

    def test_prefills_decodes_forks_and_rewinds_give_the_logits_of_the_cpu(self, cpu, path):
        expected = cpu.session().logits(IDS[:110])
        with on_gpu(path) as engine:
            session = engine.session()
            for start, end in [(0, 45), (48, 103)]:  # each a full call and a padded one
                session.prefill(IDS[start:end])
                assert_close(session.logits(IDS[end : end + 3]), expected[end : end + 3])
            assert_close(session.fork().logits(IDS[106:110]), expected[106:])
            session.rewind(11)
            assert_close(session.logits(IDS[11:14]), expected[11:14])

    def test_snapshots_are_those_of_the_cpu_and_there_is_one_bank(self, cpu, path):
        with on_gpu(path) as engine:
            ours, theirs = (Executor(each._model.decoder) for each in (engine, cpu))
            for executor in (ours, theirs):
                executor.prefill(IDS[:45])
            expected, restored = theirs.snapshot(), ours.blank()
            for name, array in expected.arrays.items():
                assert_close(ours.snapshot().arrays[name], array)
            restored.load(expected)
            assert_close(restored.decode(IDS[45]), theirs.decode(IDS[45]))
            assert ours._state.cache.nbytes == theirs._state.cache.nbytes

    def test_float16_stays_close(self, cpu, path):
        with on_gpu(path, "fp16") as engine:
            assert distance(last_logits(engine, IDS[:50]), last_logits(cpu, IDS[:50])) < 0.03

    def test_litert_lm_gives_the_same_tokens(self, cpu, path):
        assert in_a_process(OFFICIAL_FIRST_TOKENS, path, QUESTIONS) == first_tokens(cpu)


@pytest.mark.parametrize("attention", [None, one_bank.with_added_mask], ids=["grouped heads", "added mask"])
def test_what_is_refused_is_wrong_on_the_gpu_and_in_litert_lm_too(cpu, tmp_path, monkeypatch, pair, attention):
    """Once this fails, the delegate has been mended and the refusal can go."""
    path, real = one_bank.rewritten(tmp_path / "b.litertlm", attention), Needs.of
    monkeypatch.setattr(Needs, "of", lambda *graph: real(*graph)._replace(grouped_attention=False, added_mask=False))
    fallback, wrong = (last_logits(engine, IDS[:20]) for engine in pair(path, activation_data_type="fp32"))
    assert_close(fallback, last_logits(cpu, IDS[:20]))
    assert distance(wrong, fallback) > 0.5
    assert in_a_process(OFFICIAL_FIRST_TOKENS, path, QUESTIONS) != first_tokens(cpu)


def test_other_state_keeps_two_banks_and_a_cache_that_is_carried_whole_moves_between_backends(tmp_path, pair):
    def as_hybrid(proto):
        buffers = proto.llm_executor_metadata.state_buffers
        for buffer in buffers:
            if buffer.decode_input_name.endswith("_0"):  # so that it is carried whole, as a ring is
                buffer.type = StateBuffer.TYPE_LINEAR_ATTENTION
        buffers.add(decode_input_name=one_bank.COUNTER, type=StateBuffer.TYPE_LINEAR_ATTENTION)

    path = one_bank.rewritten(tmp_path / "a.litertlm", one_bank.ungrouped, counter=True)
    engines = pair(repacked(path, tmp_path / "b.litertlm", executor=as_hybrid), activation_data_type="fp32")
    theirs, ours = (Executor(engine._model.decoder) for engine in engines)
    theirs.prefill(IDS[:30])
    ours.load(theirs.snapshot())
    for token in IDS[30:33]:
        assert_close(ours.decode(token), theirs.decode(token))
    assert ours.snapshot().arrays[one_bank.COUNTER].ravel().tolist() == [4] * 4
