"""Gives real lengths to a decoder whose stored ones are primes, which LiteRT-LM takes for placeholders.

Every dimension that such a prime divides is scaled, with the constants that spell shapes. The file stays as it is.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle.container import Bundle, Section
from edge.bundle.tflite import composite_options, each, op_codes, reading, schema, stored_size, vector

_OPS = schema.BuiltinOperator
_SHAPE_OPERANDS = {_OPS.FILL: 0, _OPS.RESHAPE: 1, _OPS.BROADCAST_TO: 1, _OPS.RANGE: 1, _OPS.SLICE: 2}
_INTEGERS = {schema.TensorType.INT32: "<i4", schema.TensorType.INT64: "<i8"}
_CACHE_UPDATE = b"odml.cache_update"
_CACHE_SIZE = "cache_size"

Integers = NDArray[Any]


def fill_in(bundle: Bundle, section: Section, lengths: Mapping[int, int]) -> None:
    """Replace each prime of `lengths` with its length. A prime that divides a weight's dimension is real, and stays."""
    data = bundle.view(section)
    origin = np.frombuffer(data, np.uint8).ctypes.data
    with reading(bundle, section) as model:
        graphs = vector(model, "Subgraphs")
        ops = op_codes(model)
        shapes = [pair for graph in graphs for pair in _shapes(model, graph, lengths)]
        real = {prime for shape, stored in shapes if stored for prime in lengths if _divides(prime, shape)}
        usable = {prime: length for prime, length in lengths.items() if prime not in real}
        places = [shape for shape, _ in shapes]
        places += [values for graph in graphs for values in _size_constants(data, model, graph, ops)]
        edits = {}
        for values in places:
            sizes = values.tolist()
            scaled = [_scale(size, usable) for size in sizes]
            if scaled != sizes:
                edits[values.ctypes.data - origin] = np.array(scaled, values.dtype).tobytes()
    bundle.patch(section, edits)


def _divides(prime: int, shape: Integers) -> bool:
    return any(size > 0 and size % prime == 0 for size in shape.tolist())


def _scale(value: int, lengths: Mapping[int, int]) -> int:
    primes = [prime for prime in lengths if value > 0 and value % prime == 0]
    return value // math.prod(primes) * math.prod(lengths[prime] for prime in primes)


def _shapes(model: Any, graph: Any, primes: Mapping[int, int]) -> Iterator[tuple[Integers, bool]]:
    """The shapes that a prime divides, and whether the file holds that tensor's values."""
    for tensor in each(graph, "Tensors"):
        shape = tensor.ShapeAsNumpy()
        if isinstance(shape, np.ndarray) and any(_divides(prime, shape) for prime in primes):
            yield shape, stored_size(model.Buffers(tensor.Buffer())) > 0
            if tensor.ShapeSignatureLength():
                yield tensor.ShapeSignatureAsNumpy(), False


def _size_constants(data: memoryview, model: Any, graph: Any, ops: list[int]) -> Iterator[Integers]:
    """Views of the constants and attributes in which a graph's ops spell out sizes."""
    for op in each(graph, "Operators"):
        code = ops[op.OpcodeIndex()]
        if code == _OPS.STABLEHLO_COMPOSITE:
            yield from _cache_size(op)
        elif code in _SHAPE_OPERANDS and _SHAPE_OPERANDS[code] < op.InputsLength():
            tensor = graph.Tensors(op.Inputs(_SHAPE_OPERANDS[code]))
            buffer = model.Buffers(tensor.Buffer())
            dtype = _INTEGERS.get(tensor.Type())
            if dtype and buffer.DataLength():
                yield buffer.DataAsNumpy().view(dtype)
            elif dtype and buffer.Size():
                yield np.frombuffer(data[buffer.Offset() : buffer.Offset() + buffer.Size()], dtype)


def _cache_size(op: Any) -> Iterator[Integers]:
    """A view of a cache update's length attribute, which a GPU's kernel reads. Other composites yield nothing."""
    from flatbuffers import flexbuffers

    options = composite_options(op)
    if options.Name() == _CACHE_UPDATE and options.CompositeAttributesLength():
        raw = options.CompositeAttributesAsNumpy()
        attributes = flexbuffers.GetRoot(raw.tobytes()).AsMap
        keys = [key.AsKey for key in attributes.Keys]
        if _CACHE_SIZE in keys and attributes[_CACHE_SIZE].IsInt:
            # The root's offset, before its type and width, leads back to the map's values, in their keys' order.
            root = len(raw) - 2 - int(raw[-1])
            values = root - int.from_bytes(raw[root:-2].tobytes(), "little")
            start = values + keys.index(_CACHE_SIZE) * attributes.ByteWidth
            yield raw[start : start + attributes.ByteWidth].view(f"<i{attributes.ByteWidth}")
