"""The process in which LiteRT-LM runs, so that a crash of its native code ends only this process.

Each line of standard input is a request in JSON: its `id`, the `method` of `Worker` to call, and the `arguments`.
Requests are served in turn. Each line of the output is an event with that `id`, and a request's last event has `done`
or `error`. Only the method `cancel` takes effect at once.
"""

import contextlib
import dataclasses
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import litert_lm

from edge.decoding.results import peak_memory

Json = dict[str, Any]

_ACTIVATIONS = {"fp32": litert_lm.ActivationDataType.FLOAT32, "fp16": litert_lm.ActivationDataType.FLOAT16}
_FORMATS = {"json_schema": litert_lm.ResponseFormat.json, "regex": litert_lm.ResponseFormat.regex}


class _DescribedTool(litert_lm.Tool):  # type: ignore[misc]
    """A tool that the model is told of. Its calls are run in the parent process."""

    def __init__(self, schema: Json) -> None:
        self._schema = schema

    def get_tool_description(self) -> Json:
        return self._schema

    def execute(self, param: Any) -> None:
        raise AssertionError("automatic tool calling is off")


class Worker:
    """One engine and its conversations. Each method yields the events of one request."""

    def __init__(self) -> None:
        self._engine: Any = None
        self._conversations: dict[int, Any] = {}
        self._cancelled: set[int] = set()
        self._running: tuple[int, Any] | None = None  # a request that is generating, with what it generates in
        self._request = 0
        self._lock = threading.Lock()

    def serve(self, request: Json, emit: Callable[[Json], None]) -> None:
        self._request = request["id"]
        try:
            for event in getattr(self, request["method"])(**request["arguments"]):
                emit(event)
        except Exception as error:  # the library raises RuntimeError and ValueError, and others for bad text
            emit({"error": str(error)})
        else:
            emit({"done": True})
        self._cancelled.discard(request["id"])

    def cancel(self, request: int) -> None:
        with self._lock:
            self._cancelled.add(request)
            if self._running and self._running[0] == request:
                self._running[1].cancel_process()

    def load(self, path: str, settings: Json, threads: int) -> Iterator[Json]:
        arguments = _engine_arguments(settings, threads)
        self._engine = litert_lm.Engine(path, enable_benchmark=True, **arguments)  # it then counts tokens
        yield {}

    def tokenize(self, text: str) -> Iterator[Json]:
        yield {"ids": self._engine.tokenize(text) if text else []}

    def open(self, conversation: int, history: list[Json], settings: Json) -> Iterator[Json]:
        constraints = None
        if settings["constrained"]:
            provider = litert_lm.LiteRtLmConstraintProviderType.LL_GUIDANCE
            constraints = litert_lm.ConstrainedDecodingConfig(provider=provider)
        self._conversations[conversation] = self._engine.create_conversation(
            messages=history,
            tools=list(map(_DescribedTool, settings["tools"])),
            automatic_tool_calling=False,
            extra_context=settings["variables"],
            filter_channel_content_from_kv_cache=settings["drops_thoughts"],
            thinking_config=settings["thinking"] and litert_lm.ThinkingConfig(**settings["thinking"]),
            sampler_config=settings["sampler"] and litert_lm.SamplerConfig(**settings["sampler"]),
            constrained_decoding_config=constraints,
            enable_speculative_decoding=settings["speculates"],
            lora_config=litert_lm.LoraConfig(lora_path=settings["lora_path"]),
        )
        yield {}

    def close(self, conversation: int) -> Iterator[Json]:
        if conversation in self._conversations:
            self._conversations.pop(conversation).close()
        yield {}

    def render(self, conversation: int, message: Json) -> Iterator[Json]:
        """What LiteRT-LM would feed the model for this message, and how many tokens lie before that."""
        chat = self._conversations[conversation]
        text = chat.render_message_to_string(message)
        if not text:
            raise RuntimeError("the chat template failed")
        yield {"ids": self._engine.tokenize(text), "position": chat.token_count}

    def send(self, conversation: int, message: Json, settings: Json) -> Iterator[Json]:
        chat = self._conversations[conversation]
        penalties = settings["penalties"]
        ngram_size = settings["no_repeat_ngram_size"]
        suppressed = settings["suppress_tokens"]
        grammar = settings["grammar"]
        chunks = chat.send_message_async(
            message,
            max_output_tokens=settings["max_tokens"],
            repetition_penalty_config=litert_lm.RepetitionPenaltyConfig(**penalties) if penalties else None,
            no_repeat_ngram_config=litert_lm.NoRepeatNgramConfig(ngram_size) if ngram_size else None,
            suppress_tokens_config=litert_lm.SuppressTokensConfig(suppressed) if suppressed else None,
            response_format=_FORMATS[grammar[0]](grammar[1]) if grammar else None,
        )
        for chunk in self._until_cancelled(chat, chunks):
            calls = [{"name": call.name, "arguments": call.arguments} for call in chunk.tool_calls]
            yield {"text": str(chunk), "reasoning": "".join(chunk.channels.values()), "calls": calls}
        if self._request not in self._cancelled:
            yield {"measures": _measures(chat.get_benchmark_info()), "position": chat.token_count}

    def complete(
        self, text: str, sampler: Json | None, max_tokens: int | None, speculates: bool, lora_path: str | None
    ) -> Iterator[Json]:
        with self._engine.create_session(
            apply_prompt_template=False,
            sampler_config=sampler and litert_lm.SamplerConfig(**sampler),
            max_output_tokens=max_tokens,
            enable_speculative_decoding=speculates,
            lora_config=litert_lm.LoraConfig(lora_path=lora_path),
        ) as session:
            session.run_prefill([text])
            for chunk in self._until_cancelled(session, session.run_decode_async()):
                yield {"text": chunk.texts[0], "reasoning": "", "calls": []}
            if self._request not in self._cancelled:
                yield {"measures": _measures(session.get_benchmark_info()), "position": None}

    def score(self, text: str, continuation: str, lora_path: str | None) -> Iterator[Json]:
        adapter = litert_lm.LoraConfig(lora_path=lora_path)
        with self._engine.create_session(apply_prompt_template=False, lora_config=adapter) as session:
            session.run_prefill([text])
            scored = session.run_text_scoring([continuation], store_token_lengths=True)
            yield {"logprobs": scored.token_scores[0]}

    def _until_cancelled(self, owner: Any, chunks: Iterator[Any]) -> Iterator[Any]:
        """Yield the chunks. They are read to their end, as the library calls back until then."""
        with self._lock:
            if self._request in self._cancelled:
                return
            self._running = (self._request, owner)
        try:
            for chunk in chunks:
                if self._request in self._cancelled:
                    owner.cancel_process()  # the first may have come before the work began
                else:
                    yield chunk
        finally:
            with self._lock:
                self._running = None


def _engine_arguments(settings: Json, threads: int) -> Json:
    arguments = dict(settings)
    for name in settings.keys() & {"backend", "vision_backend", "audio_backend"}:
        on_gpu = settings[name] == "gpu"
        arguments[name] = litert_lm.Backend.GPU() if on_gpu else litert_lm.Backend.CPU(thread_count=threads)
    if "activation_data_type" in settings:
        arguments["activation_data_type"] = _ACTIVATIONS[settings["activation_data_type"]]
    return arguments


def _measures(info: Any) -> Json:
    return {**dataclasses.asdict(info), "peak_memory_bytes": peak_memory()}


def _read_requests(worker: Worker, requests: "queue.SimpleQueue[Json]") -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if request["method"] == "cancel":
            worker.cancel(**request["arguments"])
        else:
            requests.put(request)
    os._exit(0)  # the parent has gone, or has closed the engine


def main() -> None:
    output = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)  # whatever the library prints goes to the log
    severity = litert_lm.LogSeverity.INFO if "--verbose" in sys.argv else litert_lm.LogSeverity.ERROR
    litert_lm.set_min_log_severity(severity)
    worker = Worker()
    requests: queue.SimpleQueue[Json] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(worker, requests), daemon=True).start()

    def emit(event: Json) -> None:
        output.write(json.dumps({"id": request["id"], **event}) + "\n")
        output.flush()

    with contextlib.suppress(BrokenPipeError):
        while request := requests.get():
            worker.serve(request, emit)
    os._exit(0)


if __name__ == "__main__":
    main()
