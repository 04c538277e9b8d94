"""One block of a decoder as a float graph, which also shows the inputs of its linear layers."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, TfliteModel, ops, placeholder
from converters.graph.tensor import Op
from converters.quantize import ConstantPool, Recipe, float32
from converters.weights import Floats, Weight
from edge.backends.logs import captured

STREAM = "stream"

# What a sequence carries from block to block: the residual stream, and the keys and values that later blocks borrow.
BlockInputs = dict[str, Floats]
Group = tuple[Weight, ...]  # the linear layers that read one input

_MOST_THREADS = 8


def embedded(spec: specs.Embedding, ids: NDArray[np.int32], columns: slice = slice(None)) -> Floats:
    """[1, T, D]"""
    rows = np.concatenate([spec.table.rows(token, token + 1)[:, columns] for token in ids.tolist()])
    return rows[None] * np.float32(spec.scale)


class BlockGraph:
    """Block `index`, for whole sequences of `length` tokens. `replaced` has values to use for some of its weights."""

    def __init__(
        self, spec: specs.Decoder, index: int, length: int, replaced: Mapping[Weight, Floats] | None = None
    ) -> None:
        self._spec, self._index, self._length, self._replaced = spec, index, length, replaced or {}
        self._weights: dict[Tensor, Weight] = {}
        self._store = ConstantPool(Recipe(self._constant, float32))
        self._inputs: dict[str, Tensor] = {}
        self._carried: dict[str, Tensor] = {}
        self._positions = self._inputs["positions"] = placeholder([length], DType.INT32)
        self._given = {
            "positions": np.arange(length, dtype=np.int32),
            "mask": np.triu(np.full((1, 1, length, length), layers.BLOCKED, np.float32), 1),
        }
        x = self._input(STREAM, 1, length, spec.embedding.table.shape[1])
        extra = self._per_layer_input(spec.per_layer) if spec.per_layer else None
        self._carried[STREAM] = layers.block(self._store, spec.blocks[index], x, self._attend, extra=extra)
        del self._store  # it refers back to this graph, whose memory would then wait for the garbage collector

        readers: dict[Tensor, Group] = {}
        for tensor in Signature("block", self._inputs, self._carried).tensors():
            if isinstance(op := tensor.source, Op) and op.code == "FULLY_CONNECTED":
                rows, matrix = op.inputs[:2]
                if rows and matrix in self._weights:
                    readers[rows] = (*readers.get(rows, ()), self._weights[matrix])
        self.groups = {f"input_{number}": group for number, group in enumerate(readers.values())}
        taps = {} if replaced else dict(zip(self.groups, readers, strict=True))
        self._run = _compiled(self._inputs, self._carried | taps)

    def run(self, ids: NDArray[np.int32], state: BlockInputs) -> tuple[BlockInputs, dict[Group, Floats]]:
        """The state after the block and, if no weight is replaced, each group's inputs as [T, inputs]."""
        given = self._given | state
        if mix := self._spec.per_layer:
            columns = slice(self._index * mix.width, (self._index + 1) * mix.width)
            given["embeddings"] = embedded(self._spec.embedding, ids)
            given["rows"] = embedded(mix.embedding, ids, columns)[:, :, None]
        found = self._run(**{name: given[name] for name in self._inputs})
        seen = {group: found[name].reshape(self._length, -1) for name, group in self.groups.items() if name in found}
        return state | {name: found[name] for name in self._carried}, seen

    def _constant(self, weight: Weight) -> Tensor:
        values = self._replaced.get(weight)
        tensor = float32(weight if values is None else Weight.computed(weight.name, weight.shape, lambda: values))
        self._weights[tensor] = weight
        return tensor

    def _input(self, name: str, *shape: int) -> Tensor:
        self._inputs[name] = placeholder(shape)
        return self._inputs[name]

    def _per_layer_input(self, spec: specs.PerLayerEmbedding) -> Tensor:
        """From this block's rows of the projection. That serves every block, so it is in no group."""
        weight = spec.projection.weight.part(self._index * spec.width, (self._index + 1) * spec.width)
        own = replace(spec, projection=replace(spec.projection, weight=weight))
        x = self._input("embeddings", 1, self._length, weight.shape[1])
        rows = self._input("rows", 1, self._length, 1, spec.width)
        return ops.reshape(layers.per_layer_blend(ConstantPool.in_float(), own, x, rows), [1, -1, spec.width])

    def _attend(self, spec: specs.Attention, x: Tensor) -> Tensor:
        store, length = self._store, self._length
        by = layers.angles(spec.rotary, self._positions) if spec.rotary else None
        if spec.shared_kv_layer is None:
            queries, seen = layers.project(store, spec, x, by)
            if any(block.mixer.shared_kv_layer == self._index for block in self._spec.blocks):
                self._carried.update(zip(_lent(self._index), seen, strict=True))
        else:
            queries, seen = layers.project_queries(store, spec, x, by), layers.cache_inputs(spec, length)
            self._inputs.update(zip(_lent(spec.shared_kv_layer), seen, strict=True))
        mask = self._input("mask", 1, 1, length, length)
        if spec.window and spec.window < length:
            mask = layers.window_mask(mask, self._positions, spec.window, in_half=False)
        return layers.attend(store, spec, queries, seen, layers.group_mask(mask, spec.heads // spec.kv_heads))


def _lent(index: int) -> tuple[str, str]:
    return f"keys_{index}", f"values_{index}"


def function_of(x: Tensor, y: Tensor) -> Callable[[Floats], Floats]:
    """The graph from one tensor to another."""
    run = _compiled({"x": x}, {"y": y})
    return lambda values: run(x=values)["y"]


def _compiled(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[..., dict[str, Floats]]:
    file = io.BytesIO()
    TfliteModel([Signature("main", inputs, outputs)]).write(file)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with captured("calibrate"):
        interpreter = Interpreter(model_content=file.getvalue(), num_threads=min(cores, _MOST_THREADS))
        interpreter.allocate_tensors()
        runner: Callable[..., dict[str, Floats]] = interpreter.get_signature_runner("main")
    return runner
