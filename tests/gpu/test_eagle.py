"""A bundle with an EAGLE head runs on a GPU without it."""

import pytest

import edge
from tests.support.checkpoints import random_ids, reference
from tests.support.eagles import random_head

pytestmark = pytest.mark.gpu


def test_the_head_is_refused_by_name_and_left_out_of_auto(checkpoint, tmp_path, convert, pair):
    cpu, gpu = pair(convert(checkpoint, drafter=random_head(reference(checkpoint)).save(tmp_path / "head")))
    prompt, options = random_ids(20) * 2, {"max_tokens": 12, "ignore_eos": True}
    with pytest.raises(edge.UsageError, match="runs only on a CPU"):
        gpu.session().generate(prompt, speculate="eagle")
    expected = cpu.session().generate(prompt, speculate="off", **options).token_ids
    for more in ({}, {"draft_tokens": 3}):
        assert gpu.session().generate(prompt, **options, **more).token_ids == expected
