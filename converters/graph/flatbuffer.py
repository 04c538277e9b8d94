"""Encodes signatures as a TFLite flatbuffer, without their weights.

Everything that repeats is stored once. Signatures share buffers and scales, and equal vectors, ops and option tables
share one copy in the flatbuffer.
"""

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from converters.graph.external import aligned
from converters.graph.layout import BufferIndices, WeightLayout, block_scales_size, stored_size, written_size
from converters.graph.tensor import DType, Op, Shape, Signature, Tensor, WeightStream
from edge.bundle import external
from edge.bundle.container import BLOCK, OWN_MODEL_AT, OWN_MODEL_MARK
from edge.errors import CheckpointError

_MOST_TABLES = 980_000  # FlatBuffers' verifier stops at a million, and a few are not counted here
_SCHEMA_VERSION = 3
_IDENTIFIER = b"TFL3"
_Built = TypeVar("_Built")


def _table_count(tensor: Tensor) -> int:
    """How many tables a reader visits for a tensor: its own, and those of its op or of its scales."""
    source = tensor.source
    if isinstance(source, Op):
        return 3 if source.options else 2
    if isinstance(source, WeightStream) and source.block:
        return 4
    return 2 if tensor.dtype in (DType.INT8, DType.INT4) else 1


class WeightOffsets(NamedTuple):
    """Where a weight is written. Each place for its scales is an offset, and how many of their bytes go there."""

    values: int
    scales: Sequence[tuple[int, int]]


class Encoder:
    """Builds the flatbuffer, and notes where in the file each weight's values and scales belong."""

    def __init__(self, layout: WeightLayout) -> None:
        self.places: dict[Tensor, WeightOffsets] = {}
        self.end = 0
        self.guest_end = 0
        self.guest_weights_size = 0
        self._layout = layout
        self._builder = flatbuffers.Builder(1 << 20)
        self._shared: dict[Hashable, Any] = {}
        self._buffers = [self._table("Buffer")]
        self._opcodes: dict[tuple[str, int], int] = {}
        # The builder works backwards, so until it finishes a place is known by its distance from the end.
        self._offset_fields: dict[int, int] = {}  # by buffer index
        # The same fields of outer models: (buffer index, its offset field, how much earlier the model begins).
        self._outer_fields: list[tuple[int, int, int]] = []
        self._row_scales: dict[Tensor, list[tuple[int, int]]] = {}  # of a stored weight: (a vector, its bytes)
        self._subgraphs: list[Signature] = []  # of the model that is being encoded: its signatures, then their callees
        self._callee_indices: dict[int, int] = {}  # in that list, by each subgraph's `id`

    def encode(
        self,
        signatures: Sequence[Signature],
        for_litert_lm: Sequence[Signature] | None,
        uncalled: Signature | None,
        guest_signatures: Sequence[Signature] | None,
    ) -> tuple[bytes, bytearray]:
        """Return the bytes that open the file, and the flatbuffer that follows them.

        The flatbuffer lists edge-lm's own signatures. The opening holds the roots of outer models, which share all its
        tables: the guest's, whose weights come first, and the one that other runtimes see.
        """
        others_lead = OWN_MODEL_AT if for_litert_lm else 0
        guest = self._outer_model(guest_signatures, BLOCK + others_lead) if guest_signatures else None
        self.guest_weights_size = self._layout.section.size
        # A model lists the kinds of op that were met before it, and tflite-runtime refuses a list with a composite.
        own = self._model(*self._signatures(signatures), self._buffers)
        others = self._outer_model(for_litert_lm, others_lead, uncalled) if for_litert_lm else None
        self._builder.Finish(own, _IDENTIFIER)
        head = bytearray(self._builder.Output())
        self._place_weights(head)
        opening = b""
        if others:
            opening = (struct.pack("<I", others_lead + len(head) - others) + OWN_MODEL_MARK).ljust(others_lead, b"\0")
        if guest:
            root = struct.pack("<I", BLOCK + others_lead + len(head) - guest) + _IDENTIFIER
            opening = root.ljust(BLOCK, b"\0") + opening
        return opening, head

    def _outer_model(self, signatures: Sequence[Signature], lead: int, uncalled: Signature | None = None) -> int:
        """Encode a model that begins `lead` bytes before the flatbuffer, and so has other offsets for its weights."""
        graphs, entries = self._signatures(signatures, uncalled)
        buffers = list(self._buffers)
        for index, size in self._layout.rooms.items():
            buffers[index], field = self._unplaced_buffer(size)
            self._outer_fields.append((index, field, lead))
        return self._model(graphs, entries, buffers)

    def _model(self, graphs: Sequence[int], entries: Sequence[int], buffers: Sequence[int]) -> int:
        codes = [self._opcode(code, version) for code, version in self._opcodes]
        return self._table(
            "Model",
            Version=_SCHEMA_VERSION,
            OperatorCodes=self._tables(codes),
            Subgraphs=self._tables(graphs),
            Description=self._string("edge-lm"),
            Buffers=self._tables(buffers),
            SignatureDefs=self._tables(entries),
            **self._external_lists(),
        )

    def _external_lists(self) -> dict[str, int]:
        """A model's fields for the external weights that were met so far. A model with none has no such fields."""
        if not self._layout.section.buffers:
            return {}
        group = self._table("ExternalBufferGroup", Name=self._string(external.GROUP))
        packing = self._string(external.PACKING)
        buffers = [
            self._table("ExternalBuffer", Id=buffer.id, Offset=buffer.offset, Length=buffer.length, Packing=packing)
            for buffer in self._layout.section.buffers.values()
        ]
        return {"ExternalBufferGroups": self._tables([group]), "ExternalBuffers": self._tables(buffers)}

    def _place_weights(self, head: bytearray) -> None:
        """Patch the weights' offsets into the flatbuffer, and note where each weight is to be written."""
        rooms = self._layout.rooms
        offsets = self._layout.arrange(len(head))
        self.end = aligned(len(head))
        self.guest_end = self.end
        for index, distance in self._offset_fields.items():
            struct.pack_into("<Q", head, len(head) - distance, offsets[index])
            self.end = max(self.end, aligned(offsets[index] + rooms[index]))
        for index, distance, lead in self._outer_fields:
            struct.pack_into("<Q", head, len(head) - distance, lead + offsets[index])
            if lead >= BLOCK:
                self.guest_end = max(self.guest_end, offsets[index] + rooms[index])
        for tensor, (values, scales) in self._layout.buffers.items():
            if scales:
                scale_places = [(offsets[scales], rooms[scales])]
            else:  # these lie in the flatbuffer, after their vector's length
                scale_places = [(len(head) - vector + 4, size) for vector, size in self._row_scales.get(tensor, ())]
            external_buffer = self._layout.external_buffer(tensor)
            values_at = external_buffer.offset if external_buffer else offsets[values]
            self.places[tensor] = WeightOffsets(values_at, scale_places)

    def _once(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """Build an object the first time that its key is seen, and share it after that."""
        built: _Built | None = self._shared.get(key)
        if built is None:
            built = self._shared[key] = build()
        return built

    def _table(self, kind: str, **fields: Any) -> int:
        getattr(schema, f"{kind}Start")(self._builder)
        for name, value in fields.items():
            if value is not None:
                getattr(schema, f"{kind}Add{name}")(self._builder, value)
        return int(self._builder.EndObject())

    def _tables(self, offsets: Sequence[int]) -> int:
        """A vector of tables. Each entry is the distance from itself to its table, and the last is written first."""
        self._builder.Prep(4, 0)
        places = self._builder.Offset() + 4 * np.arange(len(offsets), 0, -1)
        return int(self._builder.CreateNumpyVector((places - np.array(offsets, np.int64)).astype("<u4")))

    def _string(self, text: str) -> int:
        return self._once(text, lambda: int(self._builder.CreateString(text)))

    def _integers(self, values: Sequence[int], use: str = "indices") -> int:
        return self._once((use, *values), lambda: int(self._builder.CreateNumpyVector(np.array(values, "<i4"))))

    def _signatures(
        self, signatures: Sequence[Signature], uncalled: Signature | None = None
    ) -> tuple[list[int], list[int]]:
        """Encode a model's subgraphs, and the entries of its list of signatures."""
        self._subgraphs = [*signatures, uncalled] if uncalled else list(signatures)
        self._callee_indices = {id(subgraph): index for index, subgraph in enumerate(self._subgraphs)}
        graphs = []
        entries = []
        tables = 0
        for index, subgraph in enumerate(self._subgraphs):  # encoding one appends its callees
            numbers = {tensor: number for number, tensor in enumerate(subgraph.tensors())}
            graphs.append(self._shared_subgraph(subgraph, numbers))
            tables += 1 + sum(map(_table_count, numbers))
            if index < len(signatures):
                entries.append(self._signature_entry(index, subgraph, numbers))
        if tables + len(self._buffers) > _MOST_TABLES:
            problem = f"the model's graph has {tables:,} ops, tensors and options, which is more than LiteRT loads"
            raise CheckpointError(f"{problem}: choose a model with fewer layers or experts")
        return graphs, entries

    def _shared_subgraph(self, subgraph: Signature, numbers: dict[Tensor, int]) -> int:
        """The two models cannot share a subgraph that has callees, as it names them by their places in its own."""
        if any(isinstance(tensor.source, Op) and tensor.source.callees for tensor in numbers):
            return self._subgraph(subgraph, numbers)
        return self._once(("subgraph", id(subgraph)), lambda: self._subgraph(subgraph, numbers))

    def _callee_index(self, callee: Signature) -> int:
        if id(callee) not in self._callee_indices:
            self._callee_indices[id(callee)] = len(self._subgraphs)
            self._subgraphs.append(callee)
        return self._callee_indices[id(callee)]

    def _signature_entry(self, index: int, signature: Signature, numbers: dict[Tensor, int]) -> int:
        inputs = self._tensor_maps(signature.inputs, numbers)
        outputs = self._tensor_maps(signature.outputs, numbers)
        key = self._string(signature.name)
        return self._table("SignatureDef", Inputs=inputs, Outputs=outputs, SignatureKey=key, SubgraphIndex=index)

    def _subgraph(self, signature: Signature, numbers: dict[Tensor, int]) -> int:
        """`numbers` has the index of each of the signature's tensors, in order."""
        tensors = list(numbers)
        names = {tensor: f"{signature.name}_{name}" for name, tensor in signature.inputs.items()}
        names |= {tensor: f"{signature.name}_{name}_output" for name, tensor in signature.outputs.items()}
        if not signature.names_tensors:
            names = {}
        block_scales: list[int] = []
        tables = []
        for tensor in tensors:
            name = names.get(tensor, tensor.name)
            tables.append(self._tensor(tensor, name, signature.dynamic.get(tensor, ()), len(tensors), block_scales))
        ops = [self._op(tensor.source, tensor, numbers) for tensor in tensors if isinstance(tensor.source, Op)]
        return self._table(
            "SubGraph",
            Tensors=self._tables(tables + block_scales),
            Inputs=self._integers([numbers[tensor] for tensor in signature.inputs.values()]),
            Outputs=self._integers([numbers[tensor] for tensor in signature.outputs.values()]),
            Operators=self._tables(ops),
            Name=self._string(signature.name),
        )

    def _tensor_maps(self, tensors: Mapping[str, Tensor], numbers: Mapping[Tensor, int]) -> int:
        maps = [
            self._table("TensorMap", Name=self._string(name), TensorIndex=numbers[tensor])
            for name, tensor in tensors.items()
        ]
        return self._tables(maps)

    def _tensor(self, tensor: Tensor, name: str, dynamic: Shape, count: int, block_scales: list[int]) -> int:
        """Encode a tensor. `block_scales` collects the tensors of scales, which follow the graph's own `count`."""
        source = tensor.source
        buffer = 0
        quantization = None
        if isinstance(source, bytes):
            buffer = self._once(source, lambda: self._inline_buffer(source))
        elif isinstance(source, WeightStream):
            buffer, scales = self._weight_buffers(tensor, source.block)
            if source.block:
                quantization = self._block_quantization(count + len(block_scales), source.block)
                shape = (tensor.shape[0], tensor.shape[1] // source.block)
                block_scales.append(self._tensor_table(shape, DType.FLOAT16, scales, f"{name}.scales", None))
            elif source.bare:  # with no scale at all, it crashes the GPU delegate
                quantization = self._once("unit scale", self._unit_quantization)
            elif tensor.dtype in (DType.INT8, DType.INT4):
                quantization = self._once(tensor, lambda: self._row_quantization(tensor))
        elif tensor.dtype == DType.INT8:
            quantization = self._once("unit scale", self._unit_quantization)
        external_buffer = self._layout.external_buffer(tensor)
        external_id = external_buffer.id if external_buffer else None
        return self._tensor_table(tensor.shape, tensor.dtype, buffer, name, quantization, dynamic, external_id)

    def _tensor_table(
        self,
        shape: Sequence[int],
        dtype: DType,
        buffer: int,
        name: str,
        quantization: int | None,
        dynamic: Shape = (),
        external_id: int | None = None,
    ) -> int:
        declared = [-1 if axis in dynamic else size for axis, size in enumerate(shape)]
        return self._once(
            ("tensor", tuple(shape), dtype, buffer, name, quantization, dynamic, external_id),
            lambda: self._table(
                "Tensor",
                Shape=self._integers(shape, "shape"),  # runtimes patch shapes, so no list of operands may share one
                ShapeSignature=self._integers(declared, "shape") if dynamic else None,
                Type=int(dtype),
                Buffer=buffer,
                Name=self._string(name),
                Quantization=quantization,
                HasRank=True,
                ExternalBuffer=external_id,
            ),
        )

    def _inline_buffer(self, data: bytes) -> int:
        self._builder.Prep(16, len(data))
        self._buffers.append(self._table("Buffer", Data=self._builder.CreateByteVector(data)))
        return len(self._buffers) - 1

    def _streamed_buffer(self, size: int, room: int) -> int:
        """A buffer must fit its tensor exactly. It has `size` bytes in edge-lm's model, and `room` in an outer one."""
        table, field = self._unplaced_buffer(size)
        self._offset_fields[len(self._buffers)] = field
        self._layout.rooms[len(self._buffers)] = room
        self._buffers.append(table)
        return len(self._buffers) - 1

    def _unplaced_buffer(self, size: int) -> tuple[int, int]:
        """Encode a buffer whose offset is patched in later. Return its table, and where that offset lies."""
        schema.BufferStart(self._builder)
        schema.BufferAddOffset(self._builder, 1)
        field = self._builder.Offset()
        schema.BufferAddSize(self._builder, size)
        return self._builder.EndObject(), field

    def _weight_buffers(self, tensor: Tensor, block: int | None) -> BufferIndices:
        stored = self._layout.stored(tensor)
        if stored not in self._layout.buffers:
            scales = 0
            if block:
                scales = self._streamed_buffer(block_scales_size(tensor, block), block_scales_size(stored, block))
            if stored in self._layout.external:
                self._layout.section.place(stored, stored_size(stored), written_size(stored))
                values = 0  # the empty buffer
            else:
                values = self._streamed_buffer(stored_size(tensor), stored_size(stored))
            self._layout.buffers[stored] = BufferIndices(values, scales)
        return self._layout.buffers[stored]

    def _unit_quantization(self) -> int:
        """Each integer stands for itself."""
        scale = self._builder.CreateNumpyVector(np.ones(1, "<f4"))
        zero = self._builder.CreateNumpyVector(np.zeros(1, "<i8"))
        return self._table("QuantizationParameters", Scale=scale, ZeroPoint=zero)

    def _row_quantization(self, tensor: Tensor) -> int:
        rows = tensor.shape[0]
        zeros = self._once(("zeros", rows), lambda: self._builder.CreateNumpyVector(np.zeros(rows, "<i8")))
        scales = self._builder.CreateNumpyVector(np.zeros(rows, "<f4"))
        self._row_scales.setdefault(self._layout.stored(tensor), []).append((scales, 4 * rows))
        return self._table("QuantizationParameters", Scale=scales, ZeroPoint=zeros)

    def _block_quantization(self, scales: int, block: int) -> int:
        details = self._table("BlockwiseQuantization", Scales=scales, ZeroPoints=-1, BlockSize=block)
        kind = schema.QuantizationDetails.BlockwiseQuantization
        return self._table("QuantizationParameters", DetailsType=kind, Details=details)

    def _op(self, op: Op, result: Tensor, numbers: dict[Tensor, int]) -> int:
        fields = {
            "OpcodeIndex": self._opcodes.setdefault((op.code, op.version), len(self._opcodes)),
            "Inputs": self._integers([-1 if operand is None else numbers[operand] for operand in op.inputs]),
            "Outputs": self._integers([numbers[tensor] for tensor in (*op.unread, result)]),
        }
        if op.options:
            kind, values = op.options
            values = {**values, **{option: self._callee_index(callee) for option, callee in op.callees.items()}}
            fields |= self._once((kind, *values.items()), lambda: self._option_fields(kind, values))
        return self._once(("op", *fields.items()), lambda: self._table("Operator", **fields))

    def _option_fields(self, kind: str, values: Mapping[str, Any]) -> dict[str, int]:
        """Encode an op's options, and return the op's two fields for them."""
        union = "BuiltinOptions" if hasattr(schema.BuiltinOptions, kind) else "BuiltinOptions2"
        table = getattr(schema, f"{kind}T")(**values).Pack(self._builder)
        return {union: table, f"{union}Type": getattr(getattr(schema, union), kind)}

    def _opcode(self, name: str, version: int) -> int:
        code = getattr(schema.BuiltinOperator, name)
        legacy = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        return self._table("OperatorCode", DeprecatedBuiltinCode=legacy, BuiltinCode=code, Version=version)
