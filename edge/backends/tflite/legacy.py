"""Makes graphs right for tflite-runtime 2.14, and refuses those that cannot be.

With float activations, its FULLY_CONNECTED and EMBEDDING_LOOKUP multiply by a weight's one scale. For a weight with a
scale for each row that field is left at 0, so both ops give zeros and report nothing. Here such a weight gets the
scale 1, and a MUL after the op applies the rows' scales. The stored integers stay as they are.

Its SLICE keeps the stored shape of its result after a resize, unless that shape is marked as open.
"""

from collections.abc import Sequence
from typing import Any

from edge.bundle.overlay import Overlay, target
from edge.bundle.tflite import OP_NAMES, block_size, op_codes, schema, vector

_BuiltinOp = schema.BuiltinOperator
_DataType = schema.TensorType
_NEWEST_OP = _BuiltinOp.RIGHT_SHIFT
_FULLY_CONNECTED_VERSION = 9  # later ones announce the scales and types that are dealt with here
_SCALE_FIELD = 2
_WEIGHT = 1  # the index of the weight among the inputs of both ops


class UnsupportedError(Exception):
    """A graph cannot be repaired. The message names what it has, such as "int4 weights"."""


class Repair:
    """Rewrites one subgraph after another. After the last, `codes` lists the ops that they use."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._kinds = op_codes(overlay.model)
        self.codes = list(map(self._supported_code, self._kinds, vector(overlay.model, "OperatorCodes")))
        self._added: dict[int, int] = {}
        self._scale_buffers: dict[int, int] = {}
        self._unit = overlay.table(
            "QuantizationParameters", Scale=overlay.numbers([1], "<f4"), ZeroPoint=overlay.numbers([0], "<i8")
        )
        self._tensors: list[int] = []

    def subgraph(self, graph: Any) -> tuple[list[int], list[int]]:
        """Return references to the subgraph's new tensors and ops."""
        tensors = vector(graph, "Tensors")
        self._tensors = [self._overlay.kept(tensor) for tensor in tensors]
        quantised = {index for index, tensor in enumerate(tensors) if _is_quantised(tensor)}
        ops = []
        for op in vector(graph, "Operators"):
            kind = self._kinds[op.OpcodeIndex()]
            inputs = vector(op, "Inputs")
            outputs = vector(op, "Outputs")
            if found := quantised.intersection(inputs + outputs):
                if kind not in (_BuiltinOp.FULLY_CONNECTED, _BuiltinOp.EMBEDDING_LOOKUP) or found != {inputs[_WEIGHT]}:
                    raise UnsupportedError(f"a quantised {OP_NAMES[kind]}")
                weight = tensors[inputs[_WEIGHT]]
                if _has_row_scales(weight):
                    self._tensors[inputs[_WEIGHT]] = self._tensor(
                        vector(weight, "Shape"), _DataType.INT8, weight.Buffer(), self._unit
                    )
                    repair = self._product if kind == _BuiltinOp.FULLY_CONNECTED else self._lookup
                    ops += repair(op, inputs, weight, tensors[outputs[0]])
                    continue
            if kind == _BuiltinOp.SLICE:
                self._tensors[outputs[0]] = self._with_open_shape(tensors[outputs[0]])
            ops.append(self._overlay.kept(op))
        return self._tensors, ops

    def _product(self, op: Any, inputs: Sequence[int], weight: Any, result: Any) -> list[int]:
        """Replace a FULLY_CONNECTED. Its bias and its activation move behind the MUL that applies the scales."""
        table = self._overlay.table
        old = schema.FullyConnectedOptions()
        bias = [i for i in inputs[2:] if i >= 0]
        activation = 0
        options = table("FullyConnectedOptions")
        if stored := op.BuiltinOptions():
            old.Init(stored.Bytes, stored.Pos)
            activation = old.FusedActivationFunction()
            options = table(
                "FullyConnectedOptions",
                WeightsFormat=old.WeightsFormat(),
                KeepNumDims=old.KeepNumDims(),
                AsymmetricQuantizeInputs=old.AsymmetricQuantizeInputs(),
            )
        shape = vector(result, "Shape")
        scales = self._scales(weight, [weight.Shape(0)])
        unscaled = self._add_tensor(shape)
        scaled = self._add_tensor(shape) if bias else op.Outputs(0)
        scaling = table("MulOptions", FusedActivationFunction=0 if bias else activation)
        ops = [
            self._op(op.OpcodeIndex(), [*inputs[:2], -1], unscaled, "FullyConnectedOptions", options),
            self._op(self._code_index(_BuiltinOp.MUL), [unscaled, scales], scaled, "MulOptions", scaling),
        ]
        if bias:
            adding = table("AddOptions", FusedActivationFunction=activation)
            ops.append(self._op(self._code_index(_BuiltinOp.ADD), [scaled, *bias], op.Outputs(0), "AddOptions", adding))
        return ops

    def _lookup(self, op: Any, inputs: Sequence[int], weight: Any, result: Any) -> list[int]:
        """Replace an EMBEDDING_LOOKUP. A GATHER picks the scales of the same rows, and a MUL applies them."""
        table = self._overlay.table
        shape = vector(result, "Shape")
        ones = [1] * (weight.ShapeLength() - 1)
        scales = self._scales(weight, [weight.Shape(0), *ones])
        unscaled = self._add_tensor(shape)
        chosen = self._add_tensor([*shape[:1], *ones])
        return [
            self._op(op.OpcodeIndex(), inputs, unscaled, "NONE", None),
            self._op(
                self._code_index(_BuiltinOp.GATHER),
                [scales, inputs[0]],
                chosen,
                "GatherOptions",
                table("GatherOptions"),
            ),
            self._op(
                self._code_index(_BuiltinOp.MUL), [unscaled, chosen], op.Outputs(0), "MulOptions", table("MulOptions")
            ),
        ]

    def _scales(self, weight: Any, shape: Sequence[int]) -> int:
        """Add a constant that reads the weight's scales where they lie, after their vector's length."""
        start = (target(weight.Quantization(), _SCALE_FIELD) or 0) + 4
        if start not in self._scale_buffers:
            self._scale_buffers[start] = self._overlay.buffer(start, 4 * weight.Shape(0))
        return self._add_tensor(shape, self._scale_buffers[start])

    def _add_tensor(self, shape: Sequence[int], buffer: int = 0) -> int:
        """Add a float tensor to the subgraph, and return its index."""
        self._tensors.append(self._tensor(shape, _DataType.FLOAT32, buffer, None))
        return len(self._tensors) - 1

    def _tensor(self, shape: Sequence[int], dtype: int, buffer: int, quantization: int | None) -> int:
        sizes = self._overlay.numbers(shape)
        return self._overlay.table("Tensor", Shape=sizes, Type=dtype, Buffer=buffer, Quantization=quantization)

    def _with_open_shape(self, tensor: Any) -> int:
        shape = vector(tensor, "Shape")
        sizes = self._overlay.numbers(shape)
        unknown = self._overlay.numbers([-1] * len(shape))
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

    def _supported_code(self, kind: int, entry: Any) -> int:
        """An operator code as tflite-runtime knows it. Raises UnsupportedError for a later op."""
        if kind > _NEWEST_OP:
            raise UnsupportedError(f"the op {OP_NAMES.get(kind, f'number {kind}')}")
        if kind == _BuiltinOp.IF:  # experts count on a branch taking new shapes at each call
            raise UnsupportedError("the op IF, as a mixture of experts does")
        if kind == _BuiltinOp.FULLY_CONNECTED:
            return self._code(kind, min(entry.Version(), _FULLY_CONNECTED_VERSION))
        return self._overlay.kept(entry)

    def _code_index(self, kind: int) -> int:
        """The index of an op that the repair adds. Its code is listed on first use."""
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
    if tensor.Type() >= _DataType.INT4:
        raise UnsupportedError(
            "int4 weights" if tensor.Type() == _DataType.INT4 else "a type of tensor that came later"
        )
    return bool(parameters and parameters.ScaleLength() and tensor.Type() != _DataType.FLOAT32)


def _has_row_scales(weight: Any) -> bool:
    """Whether a weight has a scale for each row. Otherwise it has a single one, which the runtime applies rightly."""
    parameters = weight.Quantization()
    if weight.Type() != _DataType.INT8 or weight.Sparsity():
        raise UnsupportedError("quantised weights that are not dense int8")
    if parameters.ZeroPointLength() and parameters.ZeroPointAsNumpy().any():
        raise UnsupportedError("int8 weights with zero points")
    if parameters.ScaleLength() == 1:
        return False
    if parameters.QuantizedDimension() or parameters.ScaleLength() != weight.Shape(0):
        raise UnsupportedError("int8 weights with a scale for each column")
    return True
