PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4
QUICK := $(PARALLEL) --dist loadfile -m "not models and not gpu and not page and not speech"
# What `make test` leaves to `make test-integration`, to stay quick.
SLOW := tests/integration tests/converters/test_check.py tests/converters/test_calibration.py \
	tests/converters/test_rotation.py tests/edge/cli/test_commands.py tests/edge/grammars/test_spellings.py \
	tests/converters/families tests/converters/sources/test_lora.py tests/edge/constraints/test_held_calls.py \
	tests/edge/speculative
# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# tflite-runtime has wheels for Python 3.10 and 3.11 on Linux.
TFLITE_PYTHON ?= $(PYTHON)

.PHONY: run test test-integration test-gpu test-models test-examples test-page test-speech test-install test-tflite test-android test-arm test-browser apk versions lint format

run: .venv/.runtime
	$(BIN)/edge run $(MODEL) --prompt "What is the capital of France?"

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK) $(addprefix --ignore ,$(SLOW))

test-integration: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK) $(SLOW)

test-models: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) --dist worksteal -m "models and not gpu"

test-examples: .venv/.dev
	$(BIN)/pytest examples

test-gpu: .venv/.dev
	tests/gpu/on-vulkan $(BIN)/pytest -m gpu

test-page: .venv/.dev
	$(BIN)/pytest -m page tests/edge/server/page

test-speech: build/speech/.ready
	PYTHONPATH=$(CURDIR)/build/speech $(BIN)/pytest -m "speech and not gpu" tests/speech
	PYTHONPATH=$(CURDIR)/build/speech tests/gpu/on-vulkan $(BIN)/pytest -m gpu tests/speech

test-android: .venv/.dev
	android_demo/tools/check

apk: .venv/.dev
	android_demo/tools/apk

test-arm: .venv/.dev
	tests/arm/check

test-browser: .venv/.dev
	web_demo/check

test-install: .venv/.dev
	PYTHON=$(PYTHON) tests/install/check

test-tflite: .venv/.dev build/tflite/.ready
	$(BIN)/pytest tests/tflite/board.py

# Too slow for CI: run it before a release, and when a bound in pyproject.toml changes.
versions: .venv/.dev
	tests/install/versions oldest $(QUICK)
	tests/install/versions newest $(QUICK)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

build/tflite/.ready: pyproject.toml | .venv/.dev
	$(TFLITE_PYTHON) -m venv --clear $(@D)
	$(BIN)/python tests/support/requirements.py > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --requirement $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

# torchaudio's libraries are CUDA builds that the CPU's torch cannot load, and its Python parts suffice.
build/speech/.ready: tests/speech/requirements.txt | .venv/.dev
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	rm -f $(@D)/torchaudio/lib/*.so
	touch $@
