"""The choice of where a graph runs."""

from dataclasses import dataclass

RUNTIMES = ("edge", "litert-lm")  # edge-lm's own, and Google's
KINDS = ("cpu", "gpu", "tflite")
ACTIVATIONS = ("fp32", "fp16")


@dataclass(frozen=True)
class Backend:
    """A kind of backend, which is one of KINDS, with its options."""

    kind: str
    threads: int
    activations: str | None = None  # the precision on a GPU; None takes what the bundle asks for
