from types import SimpleNamespace

import pytest

import edge
from edge.evaluation.task.gate import Gate
from edge.evaluation.task.report import mean_loss


def result(model, exact_match=0.8, valid_json=None, losses=(1.0, 1.0)):
    outcomes = [SimpleNamespace(loss=loss, answer_tokens=0 if loss is None else 2) for loss in losses]
    shares = {"exact_match": exact_match, "valid_json": valid_json, "tool_calls": None}
    return SimpleNamespace(model=model, loss=mean_loss(outcomes), outcomes=outcomes, **shares)


def failures(*results, has_baseline=True, min_exact_match=None, max_drop=None, max_loss_rise=None):
    return Gate(has_baseline, min_exact_match, max_drop, max_loss_rise).failures(list(results))


def test_a_share_may_drop_only_as_far_as_allowed():
    old = result("old", 0.8, valid_json=1.0)
    assert failures(old, result("new", 0.8, losses=(9, 9))) == []
    assert failures(old, result("new", 0.7)) == ["new has 70.0% exact match, where the baseline has 80.0%"]
    assert failures(old, result("new", 0.7), max_drop=0.1) == []
    assert failures(old, result("new", 0.9, 0.5)) == ["new has 50.0% valid JSON, where the baseline has 100.0%"]


def test_the_minimum_binds_every_model_but_the_baseline():
    both = (result("a", 0.5), result("b", 0.6))
    assert failures(*both, min_exact_match=0.6) == []
    assert failures(*both, has_baseline=False, min_exact_match=0.6) == [
        "a has 50.0% exact match, below the minimum of 60.0%"
    ]


def test_losses_are_compared_on_the_same_examples():
    old = result("old", losses=(1.0, None))
    assert failures(old, result("new", losses=(1.1, 9.0)), max_loss_rise=0.1) == []
    assert "a loss of 1.2000" in failures(old, result("new", losses=(1.2, 0.0)), max_loss_rise=0.1)[0]
    assert "no loss" in failures(result("old"), result("new", losses=(0.1, None)), max_loss_rise=0.1)[0]


def test_a_limit_that_cannot_hold_is_refused():
    with pytest.raises(edge.UsageError, match="from 0 to 1"):
        failures(min_exact_match=90)
    with pytest.raises(edge.UsageError, match="max_drop needs a model to compare with"):
        failures(has_baseline=False, max_drop=0.1)
