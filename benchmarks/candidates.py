"""Tokens a second with several candidates from one prefill, and with guidance. Run this on an idle machine."""

import argparse
import random
import time

from harness import SMOLLM2, THREADS, Figures, medians, print_machine, print_table

import edge

PROMPT = 256
DECODED = 64


def measure(engine: edge.Engine, count: int, **options: object) -> Figures:
    session = engine.session()
    session.prefill(random.Random(0).choices(range(engine.vocabulary_size), k=PROMPT))
    options |= {"max_tokens": DECODED, "ignore_eos": True, "temperature": 1, "seed": 0}
    started = time.perf_counter()
    replies = session.candidates((), count, **options) if count > 1 else [session.generate(**options)]
    tokens = sum(len(reply.token_ids) for reply in replies)
    return {"Tokens/s, in all": tokens / (time.perf_counter() - started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with edge.Engine(SMOLLM2, threads=THREADS, prefix_cache_mb=0) as engine:
        contestants = {f"{count} at once": lambda count=count: measure(engine, count) for count in (1, 2, 4, 8)}
        contestants["1, guided"] = lambda: measure(engine, 1, negative_prompt="Hello")
        medians(contestants, 1)  # compiles the batched signature
        results = medians(contestants, arguments.rounds)
    print_machine()
    print_table(f"SmolLM2-135M, {PROMPT} tokens in, {DECODED} out", results)


if __name__ == "__main__":
    main()
