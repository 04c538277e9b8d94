"""The server's streaming speed beside the library's, and its memory over many requests. Run this on an idle machine."""

import argparse
import contextlib
import itertools
import random
import re
import subprocess
import time
from collections.abc import Iterator

import openai
import psutil
from harness import EDGE, SMOLLM2, THREADS, Figures, medians, print_machine, print_table

import edge

WORDS = ["river", "stone", "harbour", "lantern", "winter", "garden", "letter", "island", "market", "bridge"]
OPTIONS = {"ignore_eos": True, "speculate": "off", "temperature": 0}
MEMORY_ROWS = 10


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[psutil.Process, openai.OpenAI]]:
    command = [EDGE, "serve", model, "--port", "0", "--threads", str(THREADS), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+/v1", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield psutil.Process(process.pid), openai.OpenAI(base_url=url, api_key="none", http_client=direct)
        finally:
            process.terminate()


def question(seed: int, words: int) -> str:
    """Each differs from its first words on, so that only the template's opening is ever cached."""
    return f"{seed}. Write a story with these words: {' '.join(random.Random(seed).choices(WORDS, k=words))}"


def ask(client: openai.OpenAI, text: str, tokens: int, **fields: object) -> object:
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="", messages=messages, max_tokens=tokens, extra_body=OPTIONS, **fields)


def timed(texts: Iterator[str], tokens: int, started: float) -> Figures:
    """Time a reply as its reader sees it, from the call to the last piece."""
    times = [time.perf_counter() - started for text in texts if text]
    return {"Tokens/s": tokens / times[-1], "First token, ms": times[0] * 1000}


def speed(engine: edge.Engine, client: openai.OpenAI, tokens: int, rounds: int) -> dict[str, Figures]:
    ours = itertools.count()
    theirs = itertools.count()

    def library() -> Figures:
        started = time.perf_counter()
        pieces = engine.conversation().stream(question(next(ours), 32), max_tokens=tokens, **OPTIONS)
        return timed((piece.text for piece in pieces), tokens, started)

    def server() -> Figures:
        started = time.perf_counter()
        chunks = ask(client, question(next(theirs), 32), tokens, stream=True)
        return timed((chunk.choices[0].delta.content for chunk in chunks), tokens, started)

    contestants = {"Library": library, "Server, with OpenAI's client": server}
    medians(contestants, 1)
    results = medians(contestants, rounds)
    base = results["Library"]["Tokens/s"]
    return {name: {**row, "% of the library": 100 * row["Tokens/s"] / base} for name, row in results.items()}


def one_request(client: openai.OpenAI, number: int) -> None:
    """In turn: whole, streamed, several choices, dropped part-way, and refused."""
    text = question(number, 8 + number % 57)
    kind = number % 5
    if kind == 0:
        ask(client, text, 8)
    elif kind == 1:
        list(ask(client, text, 8, stream=True, logprobs=True))
    elif kind == 2:
        ask(client, text, 4, n=2)
    elif kind == 3:
        with ask(client, text, 1000, stream=True) as chunks:
            list(itertools.islice(chunks, 3))
    else:
        with contextlib.suppress(openai.BadRequestError):
            ask(client, text * 400, 8)


def memory(process: psutil.Process, client: openai.OpenAI, requests: int) -> dict[str, Figures]:
    """Memory rises until the prefix cache has filled its budget, and should then stay level."""
    rows = {}
    step = max(1, requests // MEMORY_ROWS)
    for start in range(0, requests, step):
        sizes = []
        end = min(start + step, requests)
        for number in range(start, end):
            one_request(client, number)
            sizes.append(process.memory_info().rss / 1e6)
        rows[f"{start + 1:,} to {end:,}"] = {"Mean MB": sum(sizes) / len(sizes), "Most MB": max(sizes)}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--prefix-cache-mb", default="128", help="lower it for a model too small to fill it early")
    given = parser.parse_args()
    print_machine()
    with edge.Engine(given.model, threads=THREADS) as engine, serving(given.model) as (_, client):
        print_table(f"Streaming {given.tokens} tokens", speed(engine, client, given.tokens, given.rounds))
    with serving(given.model, "--prefix-cache-mb", given.prefix_cache_mb) as (process, client):
        print_table("Resident memory after requests", memory(process, client, given.requests))


if __name__ == "__main__":
    main()
