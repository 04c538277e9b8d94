"""What a grammar costs for each token, and once for an engine. Run this on an idle machine.

The large vocabulary is on a tiny model with random weights, so only its times are given, and no decode rate.
"""

import argparse
import time
from typing import Any

import shapes
from harness import (
    EDGE,
    SMOLLM2,
    THREADS,
    Figures,
    in_a_process,
    medians,
    print_machine,
    print_table,
    run,
    scratch_home,
)

PROMPT = "List ten cities, each with its population and a few words on what it is known for."
TOKENS = 64
LARGE = {
    "model_type": "llama",
    "vocab_size": 262_144,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}

_FIELDS = {"name": {"type": "string"}, "population": {"type": "integer"}, "known_for": {"type": "string"}}
_CITY = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_LARK = r"""
start: city~10
city: NAME " (" NUMBER "): " WORD (" " WORD)* "\n"
NAME: /[A-Z][a-z]+/
NUMBER: /[1-9][0-9]{3,7}/
WORD: /[a-z]+/
"""
GRAMMARS: dict[str, dict[str, Any]] = {
    "No grammar": {},
    "JSON schema": {"json_schema": {"type": "array", "items": _CITY, "minItems": 10}},
    "Regex": {"regex": r"([A-Z][a-z]+, \d{4,8}, [a-z ]{10,60}\n){10}"},
    "Lark": {"grammar": _LARK},
}


def contestant(bundle: str, rounds: int, with_rate: bool) -> tuple[float, dict[str, Figures]]:
    """The milliseconds of the set-up, and a row for each grammar."""
    import edge

    engine = edge.Engine(bundle, threads=THREADS, max_tokens=TOKENS, ignore_eos=True, temperature=0)
    engine.warm_up()

    def start(**options: Any) -> float:
        """Milliseconds until a reply could begin."""
        chat = engine.conversation()
        started = time.perf_counter()
        chat.stream(PROMPT, **options)
        return (time.perf_counter() - started) * 1e3

    def measure(name: str) -> Figures:
        reply = engine.conversation().send(PROMPT, **GRAMMARS[name])
        rate = {"Decode, tokens/s": reply.stats.decode_tok_s} if with_rate else {}
        return rate | {"Constraint, µs a token": reply.stats.constraint_s / len(reply.token_ids) * 1e6}

    start()  # compiles the chat template
    once = start(regex="a")
    first = {name: {"Start of its first reply, ms": start(**options)} for name, options in GRAMMARS.items()}
    rows = medians({name: lambda name=name: measure(name) for name in GRAMMARS}, rounds)
    return once, {name: rows[name] | first[name] for name in GRAMMARS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with scratch_home() as folder:
        large = folder / "large"
        shapes.write(large, LARGE)
        for index, (title, source) in enumerate({"SmolLM2-135M, int8": SMOLLM2, "262,144 tokens": large}.items()):
            bundle = folder / f"{index}.litertlm"
            run(EDGE, "convert", source, "-o", bundle, "--context", 1024)
            once, rows = in_a_process(contestant, bundle, arguments.rounds, source == SMOLLM2).result
            print_table(title, rows)
            print(f"\nSet-up, once for the engine: {once:,.0f} ms")


if __name__ == "__main__":
    main()
