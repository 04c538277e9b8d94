"""The rows that int4 matrices gain for LiteRT-LM's GPU backend. tests/gpu/test_weight_cache.py shows why."""

import numpy as np
import pytest

import converters
import edge
from converters.graph.padding import safe_rows
from converters.networks import decoder
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.signatures import read_signatures
from tests.support.checkpoints import random_ids
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees

INT4 = {"quantize": "int4", "calibration": False, "context": 128}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its matrices have 32, 64 and 160 rows, and some have biases."""
    return save_published(tmp_path_factory.mktemp("qwen") / "source", "Qwen2.5", num_hidden_layers=2)


@pytest.fixture
def both_forms(tmp_path, monkeypatch):
    """Converts with the padding, and then without."""

    def convert(source, **options):
        padded = converters.convert(source, tmp_path / "padded.litertlm", **options)
        monkeypatch.setattr(decoder, "with_padded_int4", list)
        return padded, converters.convert(source, tmp_path / "plain.litertlm", **options)

    return convert


def logits(path):
    with edge.Engine(path, threads=1) as engine:
        session = engine.session()
        ids = random_ids(20)
        session.prefill(ids[:-1])
        return session.logits(ids[-1:])


@pytest.mark.parametrize(
    ("rows", "expected"), [(1, 128), (128, 128), (576, 640), (32768, 32768), (32896, 33024), (65664, 66048)]
)
def test_each_line_of_the_texture_is_a_multiple_of_256_bytes(rows, expected):
    assert safe_rows(rows) == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"quantize": "int4-fast", "calibration": True}, {"separate_embedder": True, "external_weights": True}],
    ids=["int4", "int4-fast", "external"],
)
def test_no_bit_of_the_logits_changes_on_the_cpu(source, both_forms, options):
    padded, plain = both_forms(source, **INT4 | options)
    assert padded.stat().st_size > plain.stat().st_size
    np.testing.assert_array_equal(logits(padded), logits(plain))
    seen = [as_litert_lm_sees(path, path.with_suffix(".seen")) for path in (padded, plain)]
    np.testing.assert_array_equal(*map(logits, seen))


def test_a_matrix_is_stored_once_and_our_own_signatures_read_no_padding(tmp_path, both_forms):
    source = save_published(tmp_path / "source", "Qwen2.5", num_hidden_layers=1, hidden_size=992, head_dim=64)
    padded, plain = both_forms(source, **INT4)
    assert 1 < padded.stat().st_size / plain.stat().st_size < 1.15
    assert edge.inspect(padded).memory.weights == edge.inspect(plain).memory.weights


def test_a_decoder_that_no_gpu_runs_is_not_padded(source, both_forms):
    padded, plain = both_forms(source, kv_cache_type="int8", **INT4)
    assert padded.read_bytes() == plain.read_bytes()


def test_the_placeholder_length_divides_no_padded_size(tmp_path, both_forms):
    """LiteRT-LM would rescale such a size with the context. 1,376 rows become 1,408, which is 11 times 128."""
    source = save_published(tmp_path / "source", "Qwen2.5", num_hidden_layers=1, intermediate_size=1376)
    lengths = []
    for bundle in map(Bundle, both_forms(source, **INT4 | {"context": 8})):
        decode = read_signatures(bundle, bundle.find(Kind.GRAPH, names.DECODER))[names.DECODE]
        lengths.append(decode.inputs[names.MASK].shape[-1])
    assert lengths == [13, 11]
