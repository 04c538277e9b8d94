"""Times one reply of onnxruntime-genai. `chat.py` runs this in the peers' environment that has it."""

import json
import sys
import time

import onnxruntime_genai as genai
from harness import SENTENCE, THREADS


def reply(model: genai.Model, prompt: int, decoded: int) -> tuple[float, float]:
    """Return the tokens a second of the prefill, which includes the first token, and of decoding."""
    ids = genai.Tokenizer(model).encode(SENTENCE * prompt)[:prompt]
    length = prompt + 1 + decoded
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    started = time.perf_counter()
    generator.append_tokens(ids)
    generator.generate_next_token()
    first_token = time.perf_counter()
    for _ in range(decoded):
        generator.generate_next_token()
    return prompt / (first_token - started), decoded / (time.perf_counter() - first_token)


def main(folder: str, prompt: str, decoded: str) -> None:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)
    reply(model, int(prompt), 2)  # warms up
    print(json.dumps(reply(model, int(prompt), int(decoded))))


if __name__ == "__main__":
    main(*sys.argv[1:])
