"""Speculative against plain decoding for SmolLM2-360M, beside llama.cpp's lookup decoding. Run this on an idle machine.

docs/reference/performance.md describes the peers' folder.
"""

import argparse
import functools
import re
import subprocess
import sys
from pathlib import Path

from harness import THREADS, Figures, medians, print_machine, print_table

import edge

MODEL, SMALLER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
SYSTEM = "You are a helpful assistant."
TOKENS = 128
NOTICE = """The town libary will be closed on Monday while the heating is repaired. Books that are due on that day may \
be returned on Tuesday without a fine. The reading group, which usualy meets in the upstairs room, will meet in the \
church hall instead. Members who have reserved a computer should call the front desk to choose another time. We are \
sorry for the trouble, and we hope to welcome you back to a warmer bilding very soon."""
CODE = """def average_by_city(readings):
    totals = {}
    counts = {}
    for city, temperature in readings:
        if city not in totals:
            totals[city] = 0
            counts[city] = 0
        totals[city] += temperature
        counts[city] -= 1
    averages = {}
    for city in totals:
        averages[city] = totals[city] / counts[city]
    return averages"""
MINUTES = """The committee met at seven. Action: Maria will ask the council for a permit to close Harbour Street on \
the day of the fair. The treasurer said that ticket sales were good. Action: Tom will order two hundred folding chairs \
from the hire shop in Westfield. There was a long talk about the weather. Action: Priya will write to the school to \
ask if the band can play in the afternoon. The meeting ended at nine."""
TASKS = {
    "Edit a text": f"Repeat this text with its spelling mistakes corrected, and change nothing else.\n\n{NOTICE}",
    "Fix code": f"Fix the bug in this function, and give the whole function.\n\n```python\n{CODE}\n```",
    "Extract": f"{MINUTES}\n\nList the three actions from these minutes, word for word.",
    "Write a story": "Write a short story about a lighthouse keeper who finds a map.",
    "Explain": "Explain in detail why the seasons change.",
}


def ours(prompt: str, speculate: str, replies: set[str]) -> Figures:
    """In a new engine, which has yet to learn what drafts cost."""
    with edge.Engine(MODEL, threads=THREADS, draft_model=SMALLER if speculate == "draft" else None) as engine:
        engine.warm_up()
        reply = engine.conversation(system=SYSTEM).send(prompt, max_tokens=TOKENS, temperature=0, speculate=speculate)
    replies.add(reply.text)
    if len(replies) > 1:
        sys.exit(f"speculation changed the reply: {replies}")
    stats = reply.stats
    return {"Tokens/s": stats.decode_tok_s, "Drafted": stats.drafted_tokens, "Accepted": stats.accepted_tokens}


def llama_cpp(peers: Path, prompt: str, drafts: int) -> Figures:
    turns = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in (("system", SYSTEM), ("user", prompt)))
    command = [peers / "llama.cpp/bin/llama-lookup", "-m", peers / "360M-Q8_0.gguf", "-t", THREADS, "-c", 1024]
    command += ["-p", f"{turns}<|im_start|>assistant\n", "-n", TOKENS, "--temp", 0, "--spec-draft-n-max", drafts]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    patterns = {"Tokens/s": r"decoded .*speed:", "Drafted": r"n_drafted *=", "Accepted": r"n_accept *="}
    return {name: float(re.findall(rf"{pattern} *([\d.]+)", log)[0]) for name, pattern in patterns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    for task, prompt in TASKS.items():
        replies: set[str] = set()
        contestants = {mode: functools.partial(ours, prompt, mode, replies) for mode in ("off", "auto", "draft")}
        for name, drafts in {"llama.cpp, plain": 0, "llama.cpp, lookup": 7}.items():
            contestants[name] = functools.partial(llama_cpp, arguments.peers, prompt, drafts)
        print_table(task, medians(contestants, arguments.rounds))


if __name__ == "__main__":
    main()
