"""What `edge bench` measures: rates, the memory traffic of a step, and the time in each kind of operator."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from edge.bundle import footprint, names
from edge.bundle.container import Bundle
from edge.bundle.contents import read_contents
from edge.bundle.metadata import read_metadata
from edge.decoding.results import Stats
from edge.engine import Engine
from edge.errors import BackendError
from edge.executor import Executor
from edge.model import LoadedModel

_SENTENCE = "The ferry leaves the island at seven, and Alice counts the boats. "
_PROBE_BYTES = 512 << 20  # far more than a processor caches
_PROFILED_CHUNK = 128  # the profiler's buffer is emptied after each


def timed_runs(engine: Engine, ids: list[int], steps: int, runs: int) -> list[Stats]:
    """Prefill the ids and decode greedily, with no drafts. A first run warms up, and is not reported."""
    options: dict[str, Any] = {"max_tokens": steps + 1, "temperature": 0, "speculate": "off"}
    if engine.runtime == "edge":
        options |= {"ignore_eos": True, "stop": ()}  # a bundle's own stop strings would end a run early
    else:
        options |= {"repetition_penalty": 1, "no_repeat_ngram_size": 0}  # its sessions take neither
    prompt = ids if engine.runtime == "edge" else engine.detokenize(ids)
    engine.session().generate(prompt, **options)
    samples = [engine.session().generate(prompt, **options).stats for _ in range(runs)]
    if not all(sample.decode_tokens for sample in samples):
        raise BackendError("the model stopped at once, and LiteRT-LM cannot be made to go on: try another -p")
    return samples


def benchmark_prompt(engine: Engine, length: int) -> list[int]:
    """Random ids or, since LiteRT-LM takes text and stops at an end token, a sentence that a model will repeat."""
    if engine.runtime == "edge":
        return random.Random(0).choices(range(engine.vocabulary_size), k=length)
    return engine.tokenize(_SENTENCE * length)[:length]


def step_bytes(path: Path, tokens: float) -> float:
    """The bytes that a decode step must read: the KV cache of `tokens` tokens, and each weight that is multiplied.

    Of a mixture of experts, only the share that a token chooses counts.
    """
    bundle = Bundle(path)
    contents = read_contents(bundle)[names.DECODER]
    metadata = read_metadata(bundle)
    memory = footprint.estimate(bundle, metadata, {names.DECODER: contents})
    experts = sum(contents.multiplied[buffer].bytes for buffer in contents.in_branches)
    unread = experts * (1 - (metadata.extras.active_expert_share or 1))
    return memory.weights - unread + memory.cache_per_token * tokens


def memory_bandwidth(threads: int) -> float:
    """The memory's speed in bytes a second, from the best of several runs in which the threads only read."""
    parts = np.array_split(np.ones(_PROBE_BYTES // 4, np.int32), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return _PROBE_BYTES / min(seconds)


def operator_times(model: LoadedModel, prompt: Sequence[int], steps: int) -> dict[str, dict[str, float]]:
    """The microseconds a token that each kind of operator takes in prefill and in decoding, the largest first."""
    graph = model.decoder.graph
    executor = Executor(model.decoder)
    graph.profile()
    Executor(model.decoder).prefill(prompt[:_PROFILED_CHUNK])  # the graph has been compiled again, so it is cold

    def phase(calls: int, call: Callable[[int], object], tokens: int) -> dict[str, float]:
        times = Counter[str]()
        wall = 0.0
        for index in range(calls):
            graph.profile()
            started = time.perf_counter()
            call(index)
            wall += time.perf_counter() - started
            times += graph.profile()
        times["between operators"] = max(0, round(wall * 1e6) - times.total())
        return {name: total / tokens for name, total in times.most_common()}

    chunks = [prompt[start : start + _PROFILED_CHUNK] for start in range(0, len(prompt), _PROFILED_CHUNK)]
    prefill = phase(len(chunks), lambda index: executor.prefill(chunks[index]), len(prompt))
    executor.decode(prompt[0])
    decode = phase(steps, lambda _: executor.decode(prompt[0]), steps)
    return {"prefill": prefill, "decode": decode}
