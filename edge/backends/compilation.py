"""The handles of one LiteRT CompiledModel, on either accelerator."""

import contextlib
import ctypes
import json
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from edge.backends import native


class Compilation:
    """Reads its weights from `data` in place. `settings` has each group of options by its identifier.

    `lock` is held while the handles are made and while they are destroyed.
    """

    def __init__(
        self,
        library: native.Library,
        accelerator: int,
        data: memoryview,
        settings: Mapping[str, Mapping[str, Any]],
        lock: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        self._library, lock = library, lock or contextlib.nullcontext()
        self._names: dict[tuple[int, str], list[str]] = {}
        handles, memory = contextlib.ExitStack(), np.frombuffer(data, np.uint8)
        texts = {name.encode(): _toml(options) for name, options in settings.items()}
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
            for name, text in texts.items():  # `options` comes to own each
                library.call("AddOpaqueOptions", options, library.create("OpaqueOptions", name, text, native.KEEP))
            self.handle = create("CompiledModel", environment, self._model, options)

    def names(self, signature: int, side: str, count: int) -> list[str]:
        """Of a signature's tensors on the side "Input" or "Output", in the order that a call takes them."""
        if (signature, side) not in self._names:
            handle, name, names = ctypes.c_void_p(), ctypes.c_char_p(), []
            self._library.call("GetModelSignature", self._model, signature, ctypes.byref(handle))
            for index in range(count):
                self._library.call(f"GetSignature{side}Name", handle, index, ctypes.byref(name))
                names.append((name.value or b"").decode())
            self._names[signature, side] = names
        return self._names[signature, side]


def _toml(options: Mapping[str, Any]) -> bytes:
    return b"".join(b"%b = %b\n" % (name.encode(), _spelled(value)) for name, value in options.items())


def _spelled(value: Any) -> bytes:
    """LiteRT's parser knows no escapes: it takes whatever lies between the quotes."""
    if isinstance(value, list):
        return b"[%b]" % b", ".join(map(_spelled, value))
    if isinstance(value, str | bytes):
        return b'"%b"' % (value.encode() if isinstance(value, str) else value)
    return json.dumps(value).encode()


def _release(handles: contextlib.ExitStack, lock: contextlib.AbstractContextManager[Any]) -> None:
    with lock:
        handles.close()
