"""The choice of where a graph runs."""

from dataclasses import dataclass

import numpy as np

RUNTIMES = ("edge", "litert-lm")  # edge-lm's own, and Google's
KINDS = ("cpu", "gpu", "tflite")
ACTIVATIONS = ("fp32", "fp16")


@dataclass(frozen=True)
class Backend:
    """A kind of backend, which is one of KINDS, with its options."""

    kind: str
    threads: int
    activations: str | None = None  # the precision on a GPU; None takes what the bundle asks for


def has_wide_vectors() -> bool:
    """Whether the processor has AVX-512."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    names = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    return any(name.startswith(("AVX512", "X86_V4")) for name in names)
