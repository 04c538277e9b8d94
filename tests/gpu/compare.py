"""What the GPU's tests compare with the CPU."""

from tests.support.checkpoints import random_ids

IDS = random_ids(150)


def last_logits(engine, ids=IDS, count=4, **options):
    """After a prefill, which for IDS takes a full call and a padded one."""
    session = engine.session(**options)
    session.prefill(ids[:-count])
    return session.logits(ids[-count:])
