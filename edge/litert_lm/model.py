"""A bundle that LiteRT-LM has loaded: what every session and conversation of one engine shares."""

import logging
import shutil
import tempfile
import threading
import time
import weakref
from pathlib import Path

from edge import disk_cache
from edge.bundle import names, placeholder_lengths
from edge.bundle.container import Bundle, Kind
from edge.bundle.litert_lm import SUFFIX, litert_lm_support
from edge.bundle.metadata import Metadata, modalities, read_metadata
from edge.bundle.signatures import read_signatures
from edge.decoding.options import Options
from edge.errors import BundleError, ContextError, UsageError
from edge.executor import EngineConfig
from edge.litert_lm.adapters import AdapterFiles
from edge.litert_lm.messages import checked_text
from edge.litert_lm.process import Json, WorkerProcess
from edge.litert_lm.settings import Translator
from edge.lora import AdapterReader
from edge.prompt.text_processor import TextProcessor
from edge.runtime import lacking
from edge.text.loading import load_tokenizer

_LOG = logging.getLogger("edge")
_USUAL_CONTEXT = 4096
_MEDIA_BACKENDS = {"image": "vision_backend", "audio": "audio_backend"}


class LiteRtLmModel:
    """Holds the worker in which the engine runs. After a crash or `release`, the next use starts another."""

    def __init__(self, path: Path, config: EngineConfig, adapter_reader: AdapterReader) -> None:
        self.path = path
        self.bundle = bundle = Bundle(path)
        disk_cache.verify_once(bundle)
        self.metadata = metadata = read_metadata(bundle)
        self.tasks = metadata.tasks
        support = litert_lm_support(bundle, metadata)
        if support.problem:
            raise BundleError(f"{path} is not for LiteRT-LM, as {support.problem}: use the runtime edge")
        for option in support.lost_options:
            _LOG.warning("the model's own %s has no counterpart in LiteRT-LM, so no app can apply it", option)
        self.modalities = modalities(bundle, metadata)
        decoder = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))
        if names.DECODE not in decoder or names.LOGITS not in decoder[names.DECODE].outputs:
            raise BundleError(f"LiteRT-LM cannot run {path}: its decoder has no signature that decodes")
        self.vocabulary_size = decoder[names.DECODE].outputs[names.LOGITS].shape[-1]
        self.context = _context(bundle, metadata, config.context)
        self.text = TextProcessor(
            path,
            metadata,
            load_tokenizer(bundle),
            context=self.context,
            vocabulary_size=self.vocabulary_size,
            media_markers=(),
            is_lowered=self.context < (metadata.context or self.context),
        )
        self.options = Options().overridden(metadata.extras.sampling)
        has_assistant = bundle.find(Kind.GRAPH, names.MTP_DRAFTER) is not None
        self.translator = Translator(self.options, has_assistant, self.vocabulary_size, self.context)

        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._file = path.resolve()
        if self._file.suffix != SUFFIX:  # the Hub's cache, for one, names a file by its hash
            self._file = Path(self._folder.name, f"model{SUFFIX}")
            self._file.symlink_to(path.resolve())
        self.adapters = AdapterFiles(bundle, self._folder.name, adapter_reader)
        self._chats_opened = 0  # in the current worker
        self._threads = config.threads
        self._settings = engine_settings(config) | {"max_num_tokens": self.context}
        for modality in self.modalities:
            if setting := _MEDIA_BACKENDS.get(modality):
                self._settings[setting] = getattr(config, setting) or "cpu"
        if has_assistant:
            self._settings["enable_speculative_decoding"] = True
        self._process: WorkerProcess | None = None
        self._processes = weakref.WeakSet[WorkerProcess]()  # with those that were released and are still in use
        self._closed = False
        self._lock = threading.Lock()
        self.load_s = 0.0
        self.process()

    def process(self) -> WorkerProcess:
        """The running worker, with the bundle loaded."""
        with self._lock:
            if self._closed:
                raise UsageError("the engine is closed")
            if self._process and self._process.is_running:
                return self._process
            started = time.perf_counter()
            process = WorkerProcess()
            settings = self._settings | {"cache_dir": self._new_cache(process)}
            try:
                process.call("load", path=str(self._file), settings=settings, threads=self._threads)
            except BaseException:
                process.close()
                raise
            self._process = process
            self._chats_opened = 0
            self._processes.add(process)
            self.load_s = time.perf_counter() - started
            return process

    def _new_cache(self, process: WorkerProcess) -> str:
        """A cache that lasts could hold an earlier bundle's weights, and a GPU misreads some int4 matrices from it."""
        if "gpu" not in self._settings.values():
            return ":memory"
        folder = tempfile.mkdtemp(dir=self._folder.name)
        weakref.finalize(process, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def process_for_new_chat(self) -> WorkerProcess:
        """The worker in which to open a conversation or a session. One that has loaded too many adapters is let go."""
        with self._lock:
            limit = self.adapters.loads_per_worker
            if limit and self._chats_opened >= limit:
                self._process = None
        process = self.process()
        with self._lock:
            self._chats_opened += 1
        return process

    def tokenize(self, text: str) -> list[int]:
        return list(self.process().call("tokenize", text=checked_text(text))["ids"])

    def warm_up(self) -> None:
        base = self.adapters.base
        arguments = {"sampler": None, "max_tokens": 2, "speculates": False, "lora_path": base and base.path}
        request = self.process_for_new_chat().request("complete", text="Ready", **arguments)
        while request.next_event():
            pass

    def release(self) -> None:
        """Let the worker go. It ends once no open reply or conversation refers to it."""
        with self._lock:
            self._process = None

    def close(self) -> None:
        self._closed = True
        for process in list(self._processes):
            process.close()
        self._folder.cleanup()


def engine_settings(config: EngineConfig) -> Json:
    """LiteRT-LM's names for the settings of its decoder. Raises UsageError for one that it lacks or gets wrong."""
    if config.backend == "gpu":
        raise UsageError(
            "on a desktop's GPU, LiteRT-LM's decoder has a data race that gives wrong replies: "
            "run it on the CPU, or use the runtime edge for the GPU"
        )
    if "tflite" in (config.backend, config.vision_backend, config.audio_backend):
        raise lacking("the backend tflite")
    for name, value in {"prefill_chunk_size": config.chunk_size, "cache_increment": config.cache_increment}.items():
        if value is not None:
            raise lacking(name)
    settings = {"backend": config.backend, "max_num_tokens": config.context, "activation_data_type": config.activations}
    return {name: value for name, value in settings.items() if value is not None}


def _context(bundle: Bundle, metadata: Metadata, wanted: int | None) -> int:
    """The token limit that the engine asked for, or else the one that an app gets."""
    limit = metadata.context
    if wanted is not None and limit is not None and wanted > limit:
        advice = f"ask for less, or convert it again with --context {wanted}"
        raise ContextError(f"{bundle.path} holds {limit:,} tokens, not {wanted:,}: {advice}", wanted, limit)
    usual = metadata.litert_lm_context or _USUAL_CONTEXT
    is_placeholder = metadata.extras.family is None and placeholder_lengths.is_placeholder(usual)
    return wanted or (placeholder_lengths.rounded(usual) if is_placeholder else usual)
