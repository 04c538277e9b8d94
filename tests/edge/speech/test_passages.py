"""Where a text is cut for speech."""

from hypothesis import given, settings
from hypothesis import strategies as st

from edge.speech.wording import passages


def test_whole_sentences_are_packed_and_an_abbreviation_ends_none():
    sentence = "We met Dr. Jones and J. R. Smith at 3.30 p.m. on the pier, and he said “it is late.”"
    assert list(passages(f"{sentence} " * 5)) == [f"{sentence} {sentence}"] * 2 + [sentence]


def test_a_blank_line_ends_a_sentence_and_a_line_break_does_not():
    assert list(passages("A heading\r\n \r\nSome text\nthat goes on")) == ["A heading. Some text that goes on."]


def test_an_overlong_sentence_is_cut_between_clauses():
    found = list(passages("this clause has a few words in it, " * 20))
    assert len(found) == 4
    assert all(passage.endswith("in it,") for passage in found)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("ab1Z.,!?”- \n", max_size=6), st.integers(1, 120)), max_size=12))
def test_no_letter_is_lost_and_no_passage_is_long_or_mute(runs):
    text = "".join(part * count for part, count in runs)
    found = list(passages(text))
    assert list(filter(str.isalnum, "".join(found))) == list(filter(str.isalnum, text))
    assert all(len(passage) <= 301 and any(map(str.isalnum, passage)) for passage in found)
