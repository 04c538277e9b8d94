"""`edge.evaluate`: reads the examples, runs each model on them, and applies the gate."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from edge import resolve
from edge.arguments import integer, one_of, switch
from edge.backends import choice
from edge.decoding.options import Options
from edge.errors import BackendError, EdgeError, UsageError
from edge.evaluation.task.cases import Case, read_cases
from edge.evaluation.task.gate import Gate
from edge.evaluation.task.models import Candidate, open_candidate
from edge.evaluation.task.process import TrialProcess
from edge.evaluation.task.report import EvalReport, EvalResult
from edge.evaluation.task.trial import Setup
from edge.resolve import Progress
from edge.settings import EngineSettings
from edge.storage.files import user_path

File = str | os.PathLike[str]

_LOG = logging.getLogger("edge")
_ENGINE_ARGUMENTS = [field.name for field in dataclasses.fields(EngineSettings) if field.name != "prefix_cache_mb"]


def evaluate(
    models: File | Iterable[File],
    data: File,
    *,
    runtime: str = "edge",
    lora: File | None = None,
    baseline: File | None = None,
    max_drop: float | None = None,
    max_loss_rise: float | None = None,
    min_exact_match: float | None = None,
    limit: int | None = None,
    all_turns: bool = False,
    raw: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
    **settings: Any,
) -> EvalReport:
    """Score bundles, checkpoints and adapters on the examples in a JSONL or CSV file.

    The arguments are the flags of `edge eval`. `settings` are generation options, and those of `Engine` such as
    `threads`. `progress` gets the name of a step, the work done and its total. A model that fails the gate raises no
    error: see the report's `passed`.
    """
    names = _model_names(models, baseline)
    gate = Gate(baseline is not None, min_exact_match, max_drop, max_loss_rise)
    engine_args, options = _split_settings(runtime, settings)
    if limit is not None:
        integer(1)("limit", limit)
    if lora is not None:
        user_path("lora", lora)
    cases = read_cases(data, all_turns=switch("all_turns", all_turns), raw=switch("raw", raw))[:limit]
    longest_answer = max(map(_whole_answer, cases), key=lambda text: len(text.encode()))
    report_progress = progress or (lambda _step, _done, _total: None)

    with contextlib.ExitStack() as stack:
        candidates = {}
        bundles_first = sorted(dict.fromkeys(names), key=resolve.is_bundle, reverse=True)
        for name in bundles_first:  # so a slip shows before any conversion
            converting = functools.partial(report_progress, f"Converting {name}")
            candidates[name] = stack.enter_context(open_candidate(name, runtime, settings.get("context"), converting))
        adapters = _adapters(candidates, lora)
        results = []
        for name in names:
            setup = Setup(name, candidates[name].bundle, engine_args, options, raw, longest_answer, adapters.get(name))
            evaluating = functools.partial(report_progress, f"Evaluating {name}")
            results.append(_run(setup, candidates[name].scratch, data, cases, evaluating))
    return EvalReport(runtime, results, gate.failures(results))


def _model_names(models: File | Iterable[File], baseline: File | None) -> list[str]:
    """The names as they were given, the baseline's first."""
    given: list[Any] = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if not given:
        raise UsageError("models is empty: give at least one bundle or checkpoint")
    for model in given:
        user_path("each model", model)
    names = [os.fspath(model) for model in given]
    if baseline is None:
        return names
    user_path("baseline", baseline)
    first = os.fspath(baseline)
    others = [name for name in names if name != first]
    return [first, *(others or names)]


def _adapters(candidates: dict[str, Candidate], lora: File | None) -> dict[str, str]:
    """The adapter of each model that gets one. The others run without, so a merged bundle can stand beside them."""
    if lora is None:
        return {}
    adapters = {name: os.fspath(lora) for name, candidate in candidates.items() if candidate.takes_adapters()}
    if not adapters:
        raise UsageError(
            "no model here takes an adapter at run time: give a bundle that was converted with --lora-rank"
        )
    return adapters


def _split_settings(runtime: str, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checked arguments of `Engine`, and the checked generation options."""
    one_of(choice.RUNTIMES)("runtime", runtime)
    given = {name: value for name, value in settings.items() if value is not None}
    engine_args = {name: value for name, value in given.items() if name in _ENGINE_ARGUMENTS}
    options = {name: value for name, value in given.items() if name not in _ENGINE_ARGUMENTS}
    unset: dict[str, Any] = dict.fromkeys(_ENGINE_ARGUMENTS) | {"backend": "cpu", "prefix_cache_mb": 0}
    EngineSettings(**unset | engine_args).checked()
    Options().overridden(options)
    return engine_args | {"runtime": runtime}, options


def _whole_answer(case: Case) -> str:
    calls = json.dumps(case.calls, ensure_ascii=False) if case.calls else ""
    return f"{case.answer.get('reasoning_content', '')}{case.answer['content']}{calls}"


def _run(setup: Setup, cache: str | None, data: File, cases: list[Case], progress: Progress) -> EvalResult:
    total = 2 * len(cases)
    progress(0, total)
    with contextlib.closing(TrialProcess(cache)) as trial:
        trial.call("start", setup)
        for index, case in enumerate(cases):
            with _blaming(setup.name, data, case):
                outcome = trial.call("answer", case)
            if outcome.error:
                _LOG.warning("%s, line %d counts as wrong for %s: %s", data, case.line, setup.name, outcome.error)
            progress(index + 1, total)
        for index, case in enumerate(cases):
            with _blaming(setup.name, data, case):
                trial.call("score", index, case)
            progress(len(cases) + index + 1, total)
        result: EvalResult = trial.call("result")
    return result


@contextlib.contextmanager
def _blaming(model: str, data: File, case: Case) -> Iterator[None]:
    try:
        yield
    except EdgeError as error:
        kind = BackendError if isinstance(error, BackendError) else UsageError
        raise kind(f"{model} cannot take {data}, line {case.line}: {error}") from error
