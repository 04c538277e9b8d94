import pytest

from converters import quantize


@pytest.fixture
def unrounded(load, monkeypatch):
    """Converts as for int8, but stores the weights in float."""
    monkeypatch.setitem(quantize.RECIPES, "int8", quantize.RECIPES["none"])
    monkeypatch.setattr("converters.weights._PIECE_ELEMENTS", 1000)
    return lambda source, **options: load(source, quantize="int8", **options)
