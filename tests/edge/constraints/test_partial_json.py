"""The reader of an answer's sets, with no grammar."""

from edge.constraints import partial_json
from tests.support.grammars import Follower


def test_a_number_is_compared_with_a_long_set_without_going_through_it(monkeypatch):
    matcher = Follower({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}).matcher()
    state = matcher._json.after(b"[" + b"".join(b"%d," % number for number in range(100, 400)))
    monkeypatch.setattr(partial_json, "_signature", None)
    assert [state.after(start).may_repeat() for start in (b"3", b"399", b"4", b"3991")] == [True, True, False, False]
