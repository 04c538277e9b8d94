"""A tokenizer as a bundle holds it."""

import json

import pytest
import tokenizers

from converters.sources.tokenizer import SourceTokenizer


@pytest.mark.parametrize(("first", "as_strings"), [("a", True), (" ", False), ("#version", False)])
def test_f8_merges_are_stored_as_strings_where_those_mean_the_same(first, as_strings):
    vocabulary = {first: 0, "b": 1, f"{first}b": 2, "bb": 3}
    original = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(first, "b"), ("b", "b")]))
    stored = SourceTokenizer(json.loads(original.to_str()), {}).serialized().decode()
    assert isinstance(json.loads(stored)["model"]["merges"][0], str) == as_strings
    assert tokenizers.Tokenizer.from_str(stored).to_str() == original.to_str()
