"""One TFLite section of a bundle, compiled when it is first used."""

import contextlib
import functools
import logging
import operator
import platform
import threading
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge import disk_cache
from edge.backends import logs, native
from edge.backends.choice import Backend
from edge.backends.compiled import CompiledModel
from edge.backends.gpu import GpuTensors, compile_for_gpu
from edge.backends.memory import Arrays, allocate
from edge.bundle.container import Bundle, Kind
from edge.bundle.gpu import Needs
from edge.bundle.signatures import SignatureInfo, read_signatures
from edge.bundle.validation import verify_graph
from edge.errors import BundleError, StorageError, UsageError
from edge.storage.files import fingerprint, replacing, require_room

BoundCall = Callable[[], None]

_PACKING = 1  # raise it when the options that shape packed weights change, so that older files are made again
_LOG = logging.getLogger("edge")
_type_name = functools.cache(operator.attrgetter("name"))  # NumPy works it out anew each time, and slowly


class Graph:
    """Safe to share between threads: one signature runs at a time."""

    def __init__(self, bundle: Bundle, name: str, backend: Backend) -> None:
        disk_cache.verify_once(bundle)  # every backend and every model begins here
        self._bundle = bundle
        self._section = bundle.require(Kind.GRAPH, name)
        self.signatures = read_signatures(bundle, self._section)
        self.loaded: frozenset[str] = frozenset()
        self.backend = backend
        if backend.kind != "tflite":
            native.library_path()  # on a board without it, this names the backend that works
        self.resizes = backend.kind != "gpu"  # whether it can run on other shapes than the stored ones
        self._model: Any = None
        self._proven: set[str] = set()  # the signatures that have run on it
        self._closed = self._profiled = False
        self._lock = threading.RLock()

    @functools.cached_property
    def gpu_needs(self) -> Needs:
        return Needs.of(self._bundle, self._section)

    def load(self, names: Collection[str]) -> Any:
        """Compile these signatures, unless that is done. They join the earlier ones, to share one pool of threads."""
        with self._lock:
            if self._closed:
                raise UsageError("the engine is closed")
            if self._model is None or not self.loaded.issuperset(names):
                wanted = self.loaded.union(names)
                for name in names:
                    self._check_types(name)
                self._unload()
                if self.backend.kind != "cpu":  # there, packed weights show that this has been done
                    verify_graph(self._bundle, self._section)
                if self.backend.kind == "gpu":
                    activations = self.backend.activations
                    self._model = compile_for_gpu(self._bundle, self._section, self.gpu_needs, activations, wanted)
                elif self.backend.kind == "tflite":
                    from edge.backends.tflite.interpreter import InterpretedModel

                    with self._captured("load"):
                        self._model = InterpretedModel(self._bundle, self._section, self.backend.threads)
                    wanted = frozenset(self.signatures)
                else:
                    with self._captured("load"):
                        self._model = self._compile(self._packed_weights(), wanted)
                self.loaded = wanted
                self._bundle.evict()  # from here on XNNPACK reads its packed copy
            return self._model

    def bind(self, name: str, inputs: GpuTensors, outputs: GpuTensors) -> BoundCall:
        """A function that runs a signature on these arrays from `allocate`. One may be both input and output."""
        signature = self.signatures[name]
        for given, declared in ((inputs, signature.inputs), (outputs, signature.outputs)):
            types = {key: _type_name(array.dtype) for key, array in given.items()}
            if odd := sorted(types.items() ^ {(key, info.dtype) for key, info in declared.items()}):
                raise self.refusal(f"has an unsupported tensor {odd[0][0]} in {name}")
        with self._lock:
            model = self.load([name])
            with contextlib.nullcontext() if name in self._proven else self._captured("run"):
                buffers = model.bind(signature, inputs, outputs)

        def call() -> None:
            with self._lock:
                if name in self._proven:
                    self._model.run(signature, buffers)
                    return
                model = self.load([name])
                with self._captured("run"):  # some damage shows only now, when LiteRT prepares the ops
                    model.run(signature, buffers)
                if signature.inputs:  # or its outputs are constants, on which LiteRT remarks at each run
                    self._proven.add(name)

        return call

    def run(self, name: str, inputs: Arrays, rows: int | None = None) -> dict[str, NDArray[Any]]:
        """Run a signature once, on copies of `inputs` in its types. `rows` resizes axis 1 of each output."""
        self._check_types(name)
        signature, arrays = self.signatures[name], {}
        for key, info in signature.inputs.items():
            if key not in inputs:
                raise self.refusal(f"has the unsupported input {key}")
            given = inputs[key]
            fits = given.shape == info.shape if rows is None else given.ndim == len(info.shape)
            if not fits or given.dtype.kind != np.dtype(info.dtype).kind:
                found = f"{given.dtype}{list(given.shape)}"
                raise self.refusal(f"takes {key} as {info}, but the metadata leads to {found}")
            arrays[key] = allocate(given.shape, info.dtype)
            arrays[key][...] = given
        outputs = {
            key: allocate(shape if rows is None else (shape[0], rows, *shape[2:]), dtype)
            for key, (shape, dtype) in signature.outputs.items()
        }
        self.bind(name, arrays, outputs)()
        return outputs

    def profile(self) -> Counter[str]:
        """The microseconds in each kind of operator since the last call of this. The first switches profiling on."""
        if self.backend.kind != "cpu":
            raise UsageError(f"only the cpu backend can be profiled, not {self.backend.kind}")
        with self._lock:
            loaded = self.loaded
            if not self._profiled:
                self._profiled = True
                self._unload()
            times: Counter[str] = self.load(loaded).profiler.take()
            return times

    def touch(self) -> None:
        """Say that an array which is bound as both input and output was written to. The Interpreter keeps a copy."""
        with self._lock:
            if self._model and self.backend.kind == "tflite":
                self._model.forget()

    def first_signature(self) -> tuple[str, SignatureInfo]:
        for name, signature in self.signatures.items():
            if signature.outputs:
                return name, signature
        raise self.refusal("has no signature that gives anything")

    def refusal(self, problem: str) -> BundleError:
        return BundleError(f"edge-lm cannot run {self._bundle.path}: its {self._section.label} {problem}")

    def release(self) -> None:
        """Free the compiled graph until it next runs. A GPU's stays, as the caches on the device belong to it."""
        with self._lock:
            if self.backend.kind != "gpu":
                self._unload()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._unload()

    def _captured(self, verb: str) -> contextlib.AbstractContextManager[None]:
        return logs.captured(f"{verb} the {self._section.label} of {self._bundle.path}")

    def _check_types(self, name: str) -> None:
        signature = self.signatures[name]
        for key, info in (*signature.inputs.items(), *signature.outputs.items()):
            if info.dtype not in native.ELEMENT_TYPES:
                raise self.refusal(f"has {key} in {name} as {info.dtype}, which is no type for an input or an output")

    def _unload(self) -> None:
        self._proven.clear()
        model, self._model, self.loaded = self._model, None, frozenset()
        if model:
            model.close()

    def _compile(self, weight_cache: Path | None, selected: Collection[str] = ()) -> CompiledModel:
        data, profiled = self._bundle.view(self._section), self._profiled and bool(selected)
        return CompiledModel(data, self.backend.threads, weight_cache, selected, profiled)

    def _packed_size(self) -> int:
        """An upper estimate, with room for padding."""
        return (self._section.end - self._section.begin) * 5 // 4 + (1 << 20)

    def _packed_weights(self) -> Path | None:
        """XNNPACK's weight cache, built for every signature at once because it cannot be added to later."""
        entry = disk_cache.CacheEntry.of(disk_cache.WEIGHTS, str(self._bundle.path.resolve()), self._section.name)
        origin = [self._bundle.fingerprint, fingerprint(native.library_path().stat()), platform.machine(), _PACKING]
        if entry.is_fresh(origin):
            return entry.path
        verify_graph(self._bundle, self._section)
        try:
            disk_cache.remove_orphans()
            with replacing(entry.path) as draft:
                require_room(draft, self._packed_size())  # XNNPACK aborts the process if a write fails
                self._compile(draft).close()
            entry.record(origin)
        except StorageError as error:
            _LOG.warning("%s. Loading is slower without the weight cache; EDGE_HOME sets its folder", error)
            return None
        return entry.path
