"""What a TFLite section offers, read and checked without native code."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from edge.bundle.container import Bundle, Section
from edge.bundle.tflite import TYPE_NAMES, each, reading

FLOATS = ("float16", "float32")


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class SignatureInfo:
    """One entry point of a graph. Its tensors are read on first use, since a decoder has hundreds."""

    index: int
    _bundle: Bundle
    _section: Section

    @cached_property
    def inputs(self) -> Mapping[str, TensorInfo]:
        return self._tensors("Inputs")

    @cached_property
    def outputs(self) -> Mapping[str, TensorInfo]:
        return self._tensors("Outputs")

    def dynamic_axes(self, name: str, side: str = "Inputs") -> list[int]:
        """The axes of a tensor that are declared to take any length. The stored shape has a small number there."""
        with reading(self._bundle, self._section) as model:
            signature = model.SignatureDefs(self.index)
            tensors = self.inputs if side == "Inputs" else self.outputs
            entry = getattr(signature, side)(list(tensors).index(name))
            tensor = model.Subgraphs(signature.SubgraphIndex()).Tensors(entry.TensorIndex())
            return [axis for axis, size in enumerate(each(tensor, "ShapeSignature")) if size < 0]

    def _tensors(self, side: str) -> dict[str, TensorInfo]:
        with reading(self._bundle, self._section) as model:
            signature = model.SignatureDefs(self.index)
            graph = model.Subgraphs(signature.SubgraphIndex())
            entries = each(signature, side)
            return {entry.Name().decode(): describe(graph.Tensors(entry.TensorIndex())) for entry in entries}


def describe(tensor: Any) -> TensorInfo:
    shape = () if tensor.ShapeIsNone() else tuple(tensor.ShapeAsNumpy().tolist())
    return TensorInfo(shape, TYPE_NAMES[tensor.Type()])


def read_signatures(bundle: Bundle, section: Section) -> dict[str, SignatureInfo]:
    """The graph's signatures, in order. Raises BundleError if it is no graph, or its weights overrun the section."""
    data = bundle.view(section)
    part = f"{section.label} section"
    if bytes(data[4:8]) != b"TFL3":
        raise bundle.damaged(part, "it is not a TFLite model")
    with reading(bundle, section) as model:
        if any(buffer.Offset() + buffer.Size() > len(data) for buffer in each(model, "Buffers")):
            raise bundle.damaged(part, "its weights run past its end")
        keys = [signature.SignatureKey().decode() for signature in each(model, "SignatureDefs")]
    return {key: SignatureInfo(index, bundle, section) for index, key in enumerate(keys)}
