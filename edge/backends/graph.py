"""One TFLite section of a bundle, compiled when it is first used."""

import contextlib
import functools
import logging
import operator
import threading
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge import cpu, disk_cache
from edge.backends import logs, native
from edge.backends.choice import Backend
from edge.backends.compiled import CompiledModel, packed_size
from edge.backends.gpu import GpuTensors, compile_for_gpu
from edge.backends.memory import Arrays, allocate
from edge.bundle.container import Bundle, Kind
from edge.bundle.gpu import Needs
from edge.bundle.signatures import SignatureInfo, read_signatures
from edge.bundle.tflite import OP_NAMES, op_codes, reading
from edge.bundle.validation import verify_graph
from edge.errors import BundleError, StorageError, UsageError
from edge.storage.files import fingerprint, replacing, require_room

BoundCall = Callable[[], None]

_PACKING = 1  # raise it when the options or buffer indices behind packed weights change, so that files are made again
_LOG = logging.getLogger("edge")
_type_name = functools.cache(operator.attrgetter("name"))  # NumPy works it out anew each time, and slowly


class Graph:
    """A TFLite model with named signatures, on any backend. `bind` prepares a call that can be made many times.

    It is safe to share between threads: one signature runs at a time.
    """

    def __init__(self, bundle: Bundle, name: str, backend: Backend) -> None:
        disk_cache.verify_once(bundle)  # every use of a bundle's graphs passes here
        self._bundle = bundle
        self._section = bundle.require(Kind.GRAPH, name)
        self.signatures = read_signatures(bundle, self._section)
        self.loaded: frozenset[str] = frozenset()
        self.backend = backend
        if backend.kind != "tflite":
            native.library_path()  # on a board without it, this names the backend that works
        self.resizes = backend.kind != "gpu"  # whether it can run on other shapes than the stored ones
        self._model: Any = None
        self._has_run: set[str] = set()  # the signatures that have run on `_model`, and so print nothing more
        self._closed = False
        self._profiled = False
        self._lock = threading.RLock()

    @functools.cached_property
    def gpu_needs(self) -> Needs:
        return Needs.of(self._bundle, self._section)

    @functools.cached_property
    def _loads_whole(self) -> bool:
        """The Interpreter cannot select signatures. LiteRT can, but then keeps the branches of an IF from XNNPACK."""
        if self.backend.kind != "cpu":
            return self.backend.kind == "tflite"
        with reading(self._bundle, self._section) as model:
            return "IF" in map(OP_NAMES.get, op_codes(model))

    def load(self, names: Collection[str]) -> Any:
        """Compile these signatures, unless that is done, and return the backend's model.

        They are compiled together with the earlier ones, so that all share one pool of threads.
        """
        with self._lock:
            if self._closed:
                raise UsageError("the engine is closed")
            if self._model is None or not self.loaded.issuperset(names):
                wanted = frozenset(self.signatures) if self._loads_whole else self.loaded.union(names)
                for name in names:
                    self._check_types(name)
                self._unload()
                with self._bundle.reading():
                    self._model = self._open_model(wanted)
                self.loaded = wanted
                self._bundle.evict()  # from here on XNNPACK reads its packed copy
            return self._model

    def bind(self, name: str, inputs: GpuTensors, outputs: GpuTensors) -> BoundCall:
        """Return a function that runs a signature on these arrays.

        The arrays come from `allocate`, and one may be both an input and an output.
        """
        signature = self.signatures[name]
        for given, declared in ((inputs, signature.inputs), (outputs, signature.outputs)):
            types = {key: _type_name(array.dtype) for key, array in given.items()}
            mismatches = types.items() ^ {(key, info.dtype) for key, info in declared.items()}
            if mismatches:
                key, _ = min(mismatches)
                raise self.refusal(f"has an unsupported tensor {key} in {name}")
        with self._lock, self._bundle.reading():
            model = self.load([name])
            with contextlib.nullcontext() if name in self._has_run else self._capture_logs("run"):
                buffers = model.bind(signature, inputs, outputs)

        def call() -> None:
            with self._lock, self._bundle.reading():
                if name in self._has_run:
                    self._model.run(signature, buffers)
                    return
                model = self.load([name])
                with self._capture_logs("run"):  # some damage shows only now, when LiteRT prepares the ops
                    model.run(signature, buffers)
                if signature.inputs:  # otherwise its outputs are constants, about which LiteRT prints at each run
                    self._has_run.add(name)

        return call

    def run(self, name: str, inputs: Arrays, rows: int | None = None) -> dict[str, NDArray[Any]]:
        """Run a signature once, on copies of `inputs` in its types. `rows` resizes axis 1 of each output."""
        self._check_types(name)
        signature = self.signatures[name]
        arrays = {}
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
        """Return the microseconds in each kind of operator since the last call. The first switches profiling on."""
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
        """Report a write to an array that is bound as both input and output, since the Interpreter keeps a copy."""
        with self._lock:
            if self._model and self.backend.kind == "tflite":
                self._model.forget()

    def first_signature(self) -> tuple[str, SignatureInfo]:
        """The first signature that has outputs, with its name."""
        for name, signature in self.signatures.items():
            if signature.outputs:
                return name, signature
        raise self.refusal("has no signature that gives anything")

    def refusal(self, problem: str) -> BundleError:
        """The error to raise for a graph that edge-lm cannot run."""
        return BundleError(f"edge-lm cannot run {self._bundle.path}: its {self._section.label} {problem}")

    def set_threads(self, threads: int) -> None:
        """A compiled graph has its pool of threads, so it is compiled again when it next runs."""
        with self._lock:
            if threads != self.backend.threads:
                self.backend = replace(self.backend, threads=threads)
                self.release()

    def release(self) -> None:
        """Free the compiled graph until it next runs. A GPU's stays, as the caches on the device belong to it."""
        with self._lock:
            if self.backend.kind != "gpu":
                self._unload()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._unload()

    def _capture_logs(self, verb: str) -> contextlib.AbstractContextManager[None]:
        return logs.capture(f"{verb} the {self._section.label} of {self._bundle.path}")

    def _check_types(self, name: str) -> None:
        signature = self.signatures[name]
        for key, info in (*signature.inputs.items(), *signature.outputs.items()):
            if info.dtype not in native.ELEMENT_TYPES:
                raise self.refusal(f"has {key} in {name} as {info.dtype}, which is no type for an input or an output")

    def _open_model(self, selected: Collection[str]) -> Any:
        """Compile for the chosen backend."""
        if self.backend.kind == "cpu":
            with self._capture_logs("load"):
                return self._compile(self._packed_weights(), selected)  # the graph is verified as it is packed
        verify_graph(self._bundle, self._section)
        if self.backend.kind == "gpu":
            return compile_for_gpu(self._bundle, self._section, self.gpu_needs, self.backend.activations, selected)
        from edge.backends.tflite.interpreter import InterpretedModel

        with self._capture_logs("load"):
            return InterpretedModel(self._bundle, self._section, self.backend.threads)

    def _unload(self) -> None:
        self._has_run.clear()
        model = self._model
        self._model = None
        self.loaded = frozenset()
        if model:
            model.close()

    def _compile(self, weight_cache: Path | None, selected: Collection[str] = ()) -> CompiledModel:
        data = self._bundle.view(self._section)
        profiled = self._profiled and bool(selected)
        return CompiledModel(data, self.backend.threads, weight_cache, () if self._loads_whole else selected, profiled)

    def _packed_weights(self) -> Path | None:
        """Find or build XNNPACK's weight cache. Returns None if it cannot be written.

        It is built for every signature at once, because it cannot be added to later. Another processor packs weights
        in another way, and would rewrite the file under any process that has it mapped.
        """
        entry = disk_cache.CacheEntry.of(disk_cache.WEIGHTS, str(self._bundle.path.resolve()), self._section.name)
        origin = [self._bundle.fingerprint, fingerprint(native.library_path().stat()), cpu.identity(), _PACKING]
        if entry.is_fresh(origin):
            return entry.path
        verify_graph(self._bundle, self._section)
        try:
            # XNNPACK aborts the process if a write fails, so no two processes may count on the same room.
            with disk_cache.exclusively():
                if entry.is_fresh(origin):
                    return entry.path
                disk_cache.remove_orphans()
                with replacing(entry.path) as draft:
                    require_room(draft, packed_size(len(self._bundle.view(self._section))))
                    self._compile(draft).close()
                entry.record(origin)
        except StorageError as error:
            _LOG.warning("%s. Loading is slower without the weight cache; EDGE_HOME sets its folder", error)
            return None
        return entry.path
