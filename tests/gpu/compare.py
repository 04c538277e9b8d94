"""What the GPU's tests compare with the CPU."""

from edge.executor import Executor
from edge.executor.batch import make_batch
from tests.support.checkpoints import random_ids

IDS = random_ids(150)


def last_logits(engine, ids=IDS, count=4, **options):
    """After a prefill, which for IDS takes a full call and a padded one."""
    session = engine.session(**options)
    session.prefill(ids[:-count])
    return session.logits(ids[-count:])


def batched_logits(engine):
    """Two steps of two sequences of different lengths, both past a tiny model's sliding window and rotary switch."""
    executors = [Executor(engine._model.decoder) for _ in range(2)]
    executors[0].prefill(IDS[:54])
    executors[1].prefill(IDS[54:98])
    batch = make_batch(executors)
    batch.decode(IDS[98:100])
    return batch.decode(IDS[100:102])
