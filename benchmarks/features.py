"""Tries the same features with SmolLM2-135M in edge-lm, LiteRT-LM and llama.cpp, and checks each result.

docs/reference/performance.md describes the peers' folder. Nothing is timed. A blank cell was not tried.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import litert_lm
import openai
from harness import EDGE, SMOLLM2, THREADS, run, scratch_home

import edge

Probes = dict[str, Callable[[], object]]

QUESTION = "What is the capital of France?"
COPY = "Repeat this three times: the ferry leaves the island at seven, and the last bus meets it at the harbour."
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
SCHEMA |= {"additionalProperties": False}
PATTERN = "[0-9]{4}"
ANSWERS = (" Paris", " banana")


@contextlib.contextmanager
def serving(*command: object, home: Path) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct, max_retries=0)
    with subprocess.Popen(words, stdout=quiet, stderr=quiet, env=os.environ | {"HOME": str(home)}) as process:
        try:
            while not tried(client.models.list, quietly=True):
                if process.poll() is not None:
                    sys.exit(f"{words[0]} did not start")
                time.sleep(1)
            yield client
        finally:
            process.terminate()


def ask(client: openai.OpenAI, text: str = QUESTION, **fields: Any) -> Any:
    fields = {"max_completion_tokens": 48, "temperature": 0} | fields
    return client.chat.completions.create(model="smol", messages=[{"role": "user", "content": text}], **fields)


def said(client: openai.OpenAI, **fields: Any) -> str:
    return ask(client, **fields).choices[0].message.content


def served(client: openai.OpenAI) -> Probes:
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}

    def streams() -> bool:
        texts = [chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True) if chunk.choices]
        return sum(map(bool, texts)) > 1 and "Paris" in "".join(texts)

    def completes() -> bool:
        return bool(client.completions.create(model="smol", prompt="Once upon a", max_tokens=4).choices[0].text)

    def respond(text: str, **fields: Any) -> Any:
        return client.responses.create(model="smol", input=text, max_output_tokens=48, temperature=0, **fields)

    def follows() -> bool:
        first = respond(QUESTION)
        second = respond("And of Italy?", previous_response_id=first.id)
        return "Rome" in second.output_text

    return {
        "Server: a streamed chat": streams,
        "Server: plain completion": completes,
        "Server: the Responses API": lambda: "Paris" in respond(QUESTION).output_text,
        "Server: a response that follows a stored one": follows,
        "Server: a JSON schema": lambda: json.loads(said(client, response_format=form)) == {"city": "Oslo"},
        "Server: log-probabilities": lambda: ask(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content,
        "Server: several choices": lambda: len(ask(client, n=2, temperature=1).choices) == 2,
    }


def ours(engine: edge.Engine, folder: Path) -> Probes:
    def reply(text: str = QUESTION, **options: Any) -> edge.Reply:
        return engine.conversation().send(text, max_tokens=48, **options)

    def scores() -> bool:
        session = engine.session()
        session.prefill("The capital of France is")
        return session.score(ANSWERS[0]).logprob > session.score(ANSWERS[1]).logprob

    def restores() -> bool:
        chat = engine.conversation()
        chat.send(QUESTION)
        chat.save(folder / "saved")
        return engine.restore(folder / "saved").send("And of Italy?", max_tokens=1).stats.cached_tokens > 20

    return {
        "A regular expression": lambda: re.fullmatch(PATTERN, reply(regex=PATTERN).text),
        "A grammar": lambda: reply(grammar='start: "Oslo" | "Bergen"').text in ("Oslo", "Bergen"),
        "Scoring a continuation": scores,
        "A KV cache saved to a file": restores,
        "Drafts from the prompt": lambda: reply(COPY, speculate="ngram").stats.accepted_tokens,
    }


def official(bundle: Path) -> Probes:
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    engine = litert_lm.Engine(str(bundle), max_num_tokens=512, cache_dir=":nocache")

    def matches() -> object:
        held = litert_lm.ConstrainedDecodingConfig(provider=litert_lm.LiteRtLmConstraintProviderType.LL_GUIDANCE)
        with engine.create_conversation(constrained_decoding_config=held, max_output_tokens=48) as chat:
            reply = chat.send_message(QUESTION, response_format=litert_lm.ResponseFormat.regex(PATTERN))
        return re.fullmatch(PATTERN, reply["content"][0]["text"])

    def score(text: str) -> float:
        with engine.create_session(apply_prompt_template=False) as session:
            session.run_prefill(["The capital of France is"])
            return session.run_text_scoring([text]).scores[0]

    return {"A regular expression": matches, "Scoring a continuation": lambda: score(ANSWERS[0]) > score(ANSWERS[1])}


def llama_cpp(client: openai.OpenAI) -> Probes:
    def slot(action: str) -> Any:
        url = str(client.base_url).replace("/v1/", f"/slots/0?action={action}")
        return client.post(url, body={"filename": "saved.bin"}, cast_to=object)

    def restores() -> bool:
        ask(client, extra_body={"id_slot": 0})
        return slot("save")["n_saved"] == slot("restore")["n_restored"] > 20

    return {
        "A grammar": lambda: said(client, extra_body={"grammar": 'root ::= "Oslo" | "Bergen"'}) in ("Oslo", "Bergen"),
        "A KV cache saved to a file": restores,
        "Drafts from the prompt": lambda: ask(client, COPY).timings.get("draft_n_accepted"),
    }


def tried(probe: Callable[[], object], *, quietly: bool = False) -> bool:
    try:
        return bool(probe())
    except (openai.OpenAIError, AttributeError, ValueError) as error:
        if not quietly:
            print(repr(error)[:200], file=sys.stderr)
        return False


def cells(probes: Probes) -> dict[str, str]:
    return {name: "yes" if tried(probe) else "no" for name, probe in probes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    peers = parser.parse_args().peers
    columns = {}
    with scratch_home() as folder:
        bundle = folder / "smol.litertlm"
        start = functools.partial(serving, home=folder)
        run(EDGE, "convert", SMOLLM2, "-o", bundle, "--context", 512)
        with start(EDGE, "serve", bundle) as client, edge.Engine(bundle, prefix_cache_mb=0) as engine:
            columns["edge-lm"] = cells(served(client) | ours(engine, folder))
        command = peers / "runtime/bin/litert-lm"
        run("env", f"HOME={folder}", command, "import", bundle, "smol")
        with start(command, "serve") as client:
            columns["LiteRT-LM"] = cells(served(client) | official(bundle))
        flags = ["-t", THREADS, "-c", 2048, "--offline", "--slot-save-path", folder, "--spec-type", "ngram-simple"]
        flags += ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8]
        with start(peers / "llama.cpp/bin/llama-server", "-m", peers / "135M-Q8_0.gguf", *flags) as client:
            columns["llama.cpp"] = cells(served(client) | llama_cpp(client))
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in columns["edge-lm"]:
        print(f"| {name} | {' | '.join(column.get(name, '') for column in columns.values())} |")


if __name__ == "__main__":
    main()
