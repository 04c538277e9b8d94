"""Makes graphs right for tflite-runtime 2.14, and refuses those that cannot be.

With float activations, its FULLY_CONNECTED and EMBEDDING_LOOKUP multiply by a weight's one scale. For a weight with a
scale for each row that field is left at 0, so both ops give zeros and report nothing. Here such a weight gets the
scale 1, and a MUL after the op applies the rows' scales. The stored integers stay as they are.

Its SLICE keeps the stored shape of its result after a resize, unless that shape is marked as open.
"""

from collections.abc import Sequence
from typing import Any

from edge.backends.tflite.overlay import Overlay, target
from edge.bundle.tflite import OP_NAMES, block_size, op_codes, schema, vector

_Op, _Type = schema.BuiltinOperator, schema.TensorType
_NEWEST_OP = _Op.RIGHT_SHIFT
_FULLY_CONNECTED_VERSION = 9  # later ones announce the scales and types that are dealt with here
_SCALE_FIELD = 2
_WEIGHT = 1  # the input at which both ops take it


class UnsupportedError(Exception):
    """Says what the graph has."""


class Repair:
    """Gives the tensors and ops of each subgraph in turn. After the last, `codes` lists the ops that they use."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._kinds = op_codes(overlay.model)
        self.codes = list(map(self._known, self._kinds, vector(overlay.model, "OperatorCodes")))
        self._added: dict[int, int] = {}
        self._scale_buffers: dict[int, int] = {}
        self._unit = overlay.table(
            "QuantizationParameters", Scale=overlay.numbers([1], "<f4"), ZeroPoint=overlay.numbers([0], "<i8")
        )
        self._tensors: list[int] = []

    def subgraph(self, graph: Any) -> tuple[list[int], list[int]]:
        tensors = vector(graph, "Tensors")
        self._tensors = [self._overlay.kept(tensor) for tensor in tensors]
        quantised = {index for index, tensor in enumerate(tensors) if _is_quantised(tensor)}
        ops = []
        for op in vector(graph, "Operators"):
            kind, inputs, outputs = self._kinds[op.OpcodeIndex()], vector(op, "Inputs"), vector(op, "Outputs")
            if found := quantised.intersection(inputs + outputs):
                if kind not in (_Op.FULLY_CONNECTED, _Op.EMBEDDING_LOOKUP) or found != {inputs[_WEIGHT]}:
                    raise UnsupportedError(f"a quantised {OP_NAMES[kind]}")
                if _has_row_scales(weight := tensors[inputs[_WEIGHT]]):
                    self._tensors[inputs[_WEIGHT]] = self._tensor(
                        vector(weight, "Shape"), _Type.INT8, weight.Buffer(), self._unit
                    )
                    repair = self._product if kind == _Op.FULLY_CONNECTED else self._lookup
                    ops += repair(op, inputs, weight, tensors[outputs[0]])
                    continue
            if kind == _Op.SLICE:
                self._tensors[outputs[0]] = self._opened(tensors[outputs[0]])
            ops.append(self._overlay.kept(op))
        return self._tensors, ops

    def _product(self, op: Any, inputs: Sequence[int], weight: Any, result: Any) -> list[int]:
        """The bias and the activation move behind the scales."""
        table, old, bias = self._overlay.table, schema.FullyConnectedOptions(), [i for i in inputs[2:] if i >= 0]
        activation, options = 0, table("FullyConnectedOptions")
        if stored := op.BuiltinOptions():
            old.Init(stored.Bytes, stored.Pos)
            activation = old.FusedActivationFunction()
            options = table(
                "FullyConnectedOptions",
                WeightsFormat=old.WeightsFormat(),
                KeepNumDims=old.KeepNumDims(),
                AsymmetricQuantizeInputs=old.AsymmetricQuantizeInputs(),
            )
        shape, scales = vector(result, "Shape"), self._scales(weight, [weight.Shape(0)])
        unscaled, scaled = self._add(shape), self._add(shape) if bias else op.Outputs(0)
        scaling = table("MulOptions", FusedActivationFunction=0 if bias else activation)
        ops = [
            self._op(op.OpcodeIndex(), [*inputs[:2], -1], unscaled, "FullyConnectedOptions", options),
            self._op(self._index(_Op.MUL), [unscaled, scales], scaled, "MulOptions", scaling),
        ]
        if bias:
            adding = table("AddOptions", FusedActivationFunction=activation)
            ops.append(self._op(self._index(_Op.ADD), [scaled, *bias], op.Outputs(0), "AddOptions", adding))
        return ops

    def _lookup(self, op: Any, inputs: Sequence[int], weight: Any, result: Any) -> list[int]:
        table, shape = self._overlay.table, vector(result, "Shape")
        ones = [1] * (weight.ShapeLength() - 1)
        scales = self._scales(weight, [weight.Shape(0), *ones])
        unscaled, chosen = self._add(shape), self._add([*shape[:1], *ones])
        return [
            self._op(op.OpcodeIndex(), inputs, unscaled, "NONE", None),
            self._op(self._index(_Op.GATHER), [scales, inputs[0]], chosen, "GatherOptions", table("GatherOptions")),
            self._op(self._index(_Op.MUL), [unscaled, chosen], op.Outputs(0), "MulOptions", table("MulOptions")),
        ]

    def _scales(self, weight: Any, shape: Sequence[int]) -> int:
        """A constant that reads the weight's scales where they lie, after their vector's length."""
        start = (target(weight.Quantization(), _SCALE_FIELD) or 0) + 4
        if start not in self._scale_buffers:
            self._scale_buffers[start] = self._overlay.buffer(start, 4 * weight.Shape(0))
        return self._add(shape, self._scale_buffers[start])

    def _add(self, shape: Sequence[int], buffer: int = 0) -> int:
        self._tensors.append(self._tensor(shape, _Type.FLOAT32, buffer, None))
        return len(self._tensors) - 1

    def _tensor(self, shape: Sequence[int], dtype: int, buffer: int, quantization: int | None) -> int:
        sizes = self._overlay.numbers(shape)
        return self._overlay.table("Tensor", Shape=sizes, Type=dtype, Buffer=buffer, Quantization=quantization)

    def _opened(self, tensor: Any) -> int:
        shape = vector(tensor, "Shape")
        sizes, unknown = self._overlay.numbers(shape), self._overlay.numbers([-1] * len(shape))
        return self._overlay.table("Tensor", Shape=sizes, Type=tensor.Type(), ShapeSignature=unknown)

    def _op(self, index: int, inputs: Sequence[int], output: int, kind: str, options: int | None) -> int:
        return self._overlay.table(
            "Operator",
            OpcodeIndex=index,
            Inputs=self._overlay.numbers(inputs),
            Outputs=self._overlay.numbers([output]),
            BuiltinOptionsType=getattr(schema.BuiltinOptions, kind),
            BuiltinOptions=options,
        )

    def _known(self, kind: int, entry: Any) -> int:
        if kind > _NEWEST_OP:
            raise UnsupportedError(f"the op {OP_NAMES.get(kind, f'number {kind}')}")
        if kind == _Op.FULLY_CONNECTED:
            return self._code(kind, min(entry.Version(), _FULLY_CONNECTED_VERSION))
        return self._overlay.kept(entry)

    def _index(self, kind: int) -> int:
        if kind not in self._added:
            self._added[kind] = len(self.codes)
            self.codes.append(self._code(kind, 1))
        return self._added[kind]

    def _code(self, kind: int, version: int) -> int:
        return self._overlay.table("OperatorCode", DeprecatedBuiltinCode=kind, BuiltinCode=kind, Version=version)


def _is_quantised(tensor: Any) -> bool:
    parameters = tensor.Quantization()
    if parameters and block_size(parameters):
        raise UnsupportedError("weights with a scale for each block, as int4 has")
    if tensor.Type() >= _Type.INT4:
        raise UnsupportedError("int4 weights" if tensor.Type() == _Type.INT4 else "a type of tensor that came later")
    return bool(parameters and parameters.ScaleLength() and tensor.Type() != _Type.FLOAT32)


def _has_row_scales(weight: Any) -> bool:
    """Otherwise it has a single scale, which the runtime applies rightly."""
    parameters = weight.Quantization()
    if weight.Type() != _Type.INT8 or weight.Sparsity():
        raise UnsupportedError("quantised weights that are not dense int8")
    if parameters.ZeroPointLength() and parameters.ZeroPointAsNumpy().any():
        raise UnsupportedError("int8 weights with zero points")
    if parameters.ScaleLength() == 1:
        return False
    if parameters.QuantizedDimension() or parameters.ScaleLength() != weight.Shape(0):
        raise UnsupportedError("int8 weights with a scale for each column")
    return True
