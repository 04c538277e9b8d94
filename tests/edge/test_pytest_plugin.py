"""The fixtures that an app's tests use, in a pytest of their own."""

import subprocess
import sys

import pytest

SUITE = """
engines = []

@pytest.mark.parametrize("attempt", [1, 2])
def test_chat(edge_engine, edge_runtime, attempt):
    engine = edge_engine(BUNDLE, threads=1, max_tokens=2)
    assert engine.runtime == edge_runtime
    assert engine.conversation().send("Hi").finish_reason == "length"
    assert attempt == 1 or engines[-1] is engine
    engines.append(engine)
"""


@pytest.mark.parametrize(("flags", "count"), [([], 4), (["--edge-runtime", "litert-lm"], 2)], ids=["both", "one"])
def test_each_test_runs_in_each_runtime_and_shares_its_engine(bundle, tmp_path, flags, count):
    (tmp_path / "test_app.py").write_text(f"import pytest\nBUNDLE = {str(bundle)!r}\n{SUITE}")
    command = [sys.executable, "-m", "pytest", "--verbose", "--disable-warnings", *flags]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert f"{count} passed" in output
    assert output.count("[litert-lm-") == 2
