import pytest

from tests.support.litert_lm import in_litert_lm


@pytest.fixture(scope="module")
def phone(bundle):
    with in_litert_lm(bundle) as engine:
        yield engine
