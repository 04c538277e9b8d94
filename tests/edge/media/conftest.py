import pytest


@pytest.fixture(autouse=True)
def _no_decoder_noise(capfd):
    yield
    assert capfd.readouterr().err == ""
