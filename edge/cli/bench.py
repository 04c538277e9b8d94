"""`edge bench` times a model's prefill and decoding."""

import statistics
from typing import Any

import click

from edge.cli import common
from edge.cli.output import echo
from edge.engine import Engine
from edge.errors import ContextError
from edge.evaluation import benchmark
from edge.runtime import lacking

_LEAST_SHARE = 0.005  # an operator that takes less of a phase's time is not shown


@click.command("bench")
@common.model_argument
@click.option("-p", "--prefill-tokens", type=click.IntRange(1), default=256, show_default=True)
@click.option("-d", "--decode-tokens", type=click.IntRange(1), default=64, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Report the median of this many.")
@click.option("--profile", is_flag=True, help="Also time each kind of operator, and the memory's own speed.")
@common.engine_options(without=("vision_backend", "audio_backend", "draft_model"))
@common.json_flag
@common.verbose_flag
def command(
    model: str,
    prefill_tokens: int,
    decode_tokens: int,
    runs: int,
    profile: bool,
    as_json: bool,
    engine_args: dict[str, Any],
) -> None:
    """Time a prefill, and the greedy decoding that follows it."""
    if profile and engine_args["runtime"] != "edge":
        raise lacking("--profile")
    with Engine(common.bundle_path(model), prefix_cache_mb=0, **engine_args) as engine:
        needed = prefill_tokens + decode_tokens + 1  # the prefill gives one token of its own
        if needed > engine.context:
            message = f"the run needs {needed:,} tokens, but the context holds {engine.context:,}: lower -p or -d"
            raise ContextError(message, needed, engine.context)
        prompt = benchmark.benchmark_prompt(engine, prefill_tokens)
        result = _measure(engine, prompt, decode_tokens, runs)
        if profile:
            result["profile"] = benchmark.operator_times(engine._open(), prompt, decode_tokens)
            result["bandwidth_limit_gb_s"] = benchmark.memory_bandwidth(engine.threads) / 1e9
    if as_json:
        common.print_json(result)
    else:
        _show(result)


def _measure(engine: Engine, prompt: list[int], steps: int, runs: int) -> dict[str, Any]:
    samples = benchmark.timed_runs(engine, prompt, steps, runs)
    timings = ("prefill_tok_s", "decode_tok_s", "first_token_s", "sampling_s", "load_s")
    result = {name: statistics.median(getattr(sample, name) for sample in samples) for name in timings}
    mean_length = len(prompt) + steps / 2
    step_bytes = benchmark.step_bytes(engine.path, mean_length)
    result["bandwidth_gb_s"] = step_bytes * result["decode_tok_s"] / 1e9
    counts = {name: getattr(samples[-1], name) for name in ("prefill_tokens", "decode_tokens", "peak_memory_bytes")}
    return result | counts | {"threads": engine.threads, "runtime": engine.runtime}


def _show(result: dict[str, Any]) -> None:
    reached = result["bandwidth_gb_s"]
    limit = result.get("bandwidth_limit_gb_s")
    peak = result["peak_memory_bytes"]
    share = f", {reached / limit:.0%} of the {limit:.1f} GB/s at which the threads can read" if limit else ""
    common.print_table(
        [
            ["Prefill", f"{result['prefill_tok_s']:,.1f} tokens/s over {result['prefill_tokens']} tokens"],
            ["Decode", f"{result['decode_tok_s']:,.1f} tokens/s over {result['decode_tokens']} tokens"],
            ["Bandwidth", f"{reached:.1f} GB/s of weights and cache while decoding{share}"],
            ["First token", f"{result['first_token_s']:.3f} s"],
            ["Load", f"{result['load_s']:.3f} s"],
            ["Peak memory", common.size_text(peak) if peak else "unknown"],
            ["Threads", str(result["threads"])],
        ]
    )
    for phase, times in result.get("profile", {}).items():
        echo()
        echo(f"{phase.capitalize()}, microseconds for each token")
        total = sum(times.values())
        for name, time in times.items():
            if time >= _LEAST_SHARE * total:
                echo(f"{time:10,.1f} {time / total:4.0%}  {name}")
