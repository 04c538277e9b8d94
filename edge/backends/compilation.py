"""The handles of one LiteRT CompiledModel, on either accelerator."""

import contextlib
import ctypes
import json
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from edge.backends import native
from edge.errors import BackendError


class Compilation:
    """Compiles a TFLite model, and owns the native handles until `close`.

    LiteRT reads the weights from `data` in place. `option_groups` maps the identifier of each group to its options.

    `lock` is held while the handles are made and while they are destroyed.
    """

    def __init__(
        self,
        library: native.Library,
        accelerator: int,
        data: memoryview,
        option_groups: Mapping[str, Mapping[str, Any]],
        lock: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        self._library = library
        lock = lock or contextlib.nullcontext()
        self._names: dict[tuple[int, str], list[str]] = {}
        handles = contextlib.ExitStack()
        memory = np.frombuffer(data, np.uint8)
        texts = {name.encode(): _toml(options) for name, options in option_groups.items()}
        handles.callback(lambda: (memory, texts))  # LiteRT points into these for as long as the handles live
        self.close = weakref.finalize(self, _release, handles, lock)
        self.close.atexit = False

        def create(kind: str, *arguments: Any, variant: str = "") -> ctypes.c_void_p:
            handle = library.create(kind + variant, *arguments)
            handles.callback(library.destroy, kind, handle)
            return handle

        with lock:
            environment = native.environment(library, accelerator)
            self._model = create("Model", environment, memory.ctypes.data, memory.size, variant="FromBuffer")
            options = create("Options")
            library.call("SetOptionsHardwareAccelerators", options, accelerator)
            for name, text in texts.items():  # `options` takes ownership of each group
                library.call("AddOpaqueOptions", options, library.create("OpaqueOptions", name, text, native.KEEP))
            self.handle = create("CompiledModel", environment, self._model, options)

    def names(self, signature: int, side: str, declared: Collection[str]) -> list[str]:
        """The `declared` tensors of a signature, in the order that a call takes them. `side` is "Input" or "Output"."""
        if (signature, side) not in self._names:
            handle = ctypes.c_void_p()
            name = ctypes.c_char_p()
            names = []
            self._library.call("GetModelSignature", self._model, signature, ctypes.byref(handle))
            for index in range(len(declared)):
                self._library.call(f"GetSignature{side}Name", handle, index, ctypes.byref(name))
                names.append((name.value or b"").decode())
            if set(names) != set(declared):
                raise BackendError("LiteRT finds other tensors in a signature than it lists, so the graph is damaged")
            self._names[signature, side] = names
        return self._names[signature, side]


def _toml(options: Mapping[str, Any]) -> bytes:
    return b"".join(b"%b = %b\n" % (name.encode(), _toml_value(value)) for name, value in options.items())


def _toml_value(value: Any) -> bytes:
    """Write one value for LiteRT's parser, which knows no escapes and takes whatever lies between the quotes."""
    if isinstance(value, list):
        return b"[%b]" % b", ".join(map(_toml_value, value))
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return b'"%b"' % value
    return json.dumps(value).encode()


def _release(handles: contextlib.ExitStack, lock: contextlib.AbstractContextManager[Any]) -> None:
    with lock:
        handles.close()
