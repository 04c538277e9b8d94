"""A prefill's calls are queued on the GPU, and whatever stops it leaves a cache that holds what it says."""

import pytest

import converters
import edge
from edge.backends import device
from edge.executor import Executor, call_queue
from edge.executor.step import DecoderStep
from tests.support.checkpoints import assert_close, random_ids, reference_logits

pytestmark = pytest.mark.gpu

IDS = random_ids(500)  # four chunks


@pytest.fixture(scope="module")
def gpu(checkpoint, tmp_path_factory):
    path = converters.convert(checkpoint, tmp_path_factory.mktemp("prefill") / "float.litertlm", quantize="none")
    with edge.Engine(path, backend="gpu", prefix_cache_mb=0) as engine:
        yield engine


@pytest.fixture
def events(monkeypatch):
    """Notes each `prepare`, `call` and `wait`. `faults` has an error for the event with that number."""

    class Events(list):
        faults = {}  # noqa: RUF012

    seen = Events()

    def record(owner, name):
        real = getattr(owner, name)

        def recording(*arguments):
            seen.append(name)
            if fault := seen.faults.pop(len(seen), None):
                raise fault
            return real(*arguments)

        monkeypatch.setattr(owner, name, recording)

    record(DecoderStep, "prepare")
    record(DecoderStep, "call")
    record(device, "wait")
    monkeypatch.setattr(call_queue, "_MOST_QUEUED_S", 0)
    return seen


def assert_goes_on(executor, checkpoint):
    assert executor.tokens == IDS[: len(executor.tokens)]
    executor.advance_to(IDS[:-1])
    assert_close(executor.decode(IDS[-1]), reference_logits(checkpoint, IDS)[-1])


def test_each_chunk_is_prepared_before_the_last_is_waited_for(gpu, events, checkpoint):
    executor = Executor(gpu._model.decoder)
    earlier = device.traffic()
    executor.prefill(IDS[:-1])
    assert events == ["prepare", "call", *["prepare", "wait", "call"] * 3, "wait"]
    assert device.traffic().since(earlier).from_gpu == 4 * 128 * 4  # only the four waits read anything
    assert_goes_on(executor, checkpoint)


def test_a_fast_gpu_is_given_several_calls_at_once(gpu, events, monkeypatch):
    monkeypatch.setattr(call_queue, "_MOST_QUEUED_S", 1e9)
    Executor(gpu._model.decoder).prefill(IDS)
    assert events == ["prepare", "call", "prepare", "wait", "call", *["prepare", "call"] * 2, "wait"]


def test_a_cancel_during_a_wait_queues_nothing_more(gpu, events, checkpoint):
    executor = Executor(gpu._model.decoder)
    executor.prefill(IDS, lambda: events.count("wait") == 2)
    assert (events.count("call"), len(executor.tokens)) == (2, 256)
    assert_goes_on(executor, checkpoint)


@pytest.mark.parametrize(
    ("number", "fault", "kept"),
    [
        (6, KeyboardInterrupt, 256),
        (7, KeyboardInterrupt, 256),
        (8, edge.BackendError, 256),
        (7, edge.BackendError, 0),
        (12, edge.BackendError, 0),
    ],
    ids=["Ctrl-C as it prepares", "Ctrl-C as it waits", "a refused call", "a call that fails later", "the last call"],
)
def test_an_error_leaves_the_state_whole(gpu, events, checkpoint, number, fault, kept):
    executor = Executor(gpu._model.decoder)
    events.faults[number] = fault("stopped")
    with pytest.raises(fault):
        executor.prefill(IDS[:-1])
    assert len(executor.tokens) == kept
    assert_goes_on(executor, checkpoint)
