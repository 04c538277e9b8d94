"""Fixtures for an app's own tests, which run each test in edge-lm's runtime and in LiteRT-LM.

Installing edge-lm registers this plugin with pytest.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest

import edge

_RUNTIMES = ("edge", "litert-lm")  # spelled out, since pytest imports this file in every project's tests


def pytest_addoption(parser: pytest.Parser) -> None:
    summary = "Run the tests that use edge_engine in this runtime only. By default they run in each."
    parser.getgroup("edge-lm").addoption("--edge-runtime", choices=_RUNTIMES, help=summary)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "edge_runtime" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--edge-runtime")
        metafunc.parametrize("edge_runtime", [chosen] if chosen else _RUNTIMES, indirect=True, scope="session")


@pytest.fixture(scope="session")
def edge_runtime(request: pytest.FixtureRequest) -> str:
    """The name of the runtime in which the test runs: "edge" or "litert-lm"."""
    return str(request.param)


@pytest.fixture(scope="session")
def edge_engine(edge_runtime: str) -> Iterator[Callable[..., "edge.Engine"]]:
    """Takes the arguments of `edge.Engine`, and gives that engine in the test's runtime.

    Tests that ask for the same model and settings share one engine, so they should not close it.
    """
    engines: dict[str, edge.Engine] = {}

    def load(model: str | os.PathLike[str], **settings: Any) -> edge.Engine:
        key = repr((os.fspath(model), sorted(settings.items())))
        if key not in engines:
            engines[key] = edge.Engine(model, runtime=edge_runtime, **settings)
        return engines[key]

    yield load
    for engine in engines.values():
        engine.close()
