"""Graphs whose weights lie in a section of their own: checks their references, and turns them into ordinary buffers.

A tensor of such a graph has the id of an *external buffer*, which is a slice of a named *group*. LiteRT takes the name
of a group that it was not given for a path, and opens that file. So edge-lm never shows LiteRT an external buffer.
Fields are given by their numbers in TFLite's schema, since a board's older classes lack them.
"""

from typing import NamedTuple

import numpy as np

from edge.bundle import names
from edge.bundle.mapping import ByteRange
from edge.bundle.overlay import Overlay
from edge.bundle.schema import TYPE_BITS
from edge.bundle.sizes import buffer_sizes, element_counts
from edge.bundle.tables import Flaw, Numbers, Tables, require

GROUP = "tflite_weights"  # stands for the weights section with the graph's `model_type`
PACKING = "unpacked"  # the bytes are those of an ordinary buffer
ALIGNMENT = 64
# The graphs for which LiteRT-LM 0.18.1 reads a weights section. It does not for those that end a picture or a clip,
# nor for a decoder with dynamic shapes.
LITERT_LM_GRAPHS = frozenset(
    {
        names.DECODER,
        names.EMBEDDER,
        names.PER_LAYER_EMBEDDER,
        names.MTP_DRAFTER,
        names.VISION_ENCODER,
        names.VISION_ADAPTER,
        names.AUDIO_ENCODER,
        names.AUDIO_ADAPTER,
    }
)

_IDENTIFIER = b"TFL3"
_MODEL_GROUPS = 8
_MODEL_EXTERNAL_BUFFERS = 9
_TENSOR_EXTERNAL_BUFFER = 10
_OP_LARGE_OPTIONS = 9
# The fields that a table keeps when it is written again, by their names in the schema.
_TENSOR_REFERENCES = {"Shape": 0, "Name": 3, "Quantization": 4, "Sparsity": 6, "ShapeSignature": 7, "VariantTensors": 9}
_SUBGRAPH_REFERENCES = {"Inputs": 1, "Outputs": 2, "Operators": 3, "Name": 4}


class Slice(NamedTuple):
    """The bytes of one weight, from the start of the weights section."""

    offset: int
    length: int


def has_external_weights(data: memoryview) -> bool:
    """Whether a graph lists external buffers or groups, or is too damaged to tell."""
    try:
        model = Tables.root(data)
        return any(model.lengths(field, 4).any() for field in (_MODEL_GROUPS, _MODEL_EXTERNAL_BUFFERS))
    except Flaw:
        return data[4:8] == _IDENTIFIER


def external_ids(tensors: Tables) -> Numbers:
    """The id of each tensor's external buffer, or 0 if it has none."""
    return tensors.scalars(_TENSOR_EXTERNAL_BUFFER, "<u4")


def read_slices(data: memoryview, weights: ByteRange | None) -> dict[int, Slice]:
    """Find each external tensor's bytes, by the position of its table. Raises Flaw unless `weights` holds them all."""
    require(data[4:8] == _IDENTIFIER, "it is not a TFLite model")
    model = Tables.root(data)
    listed = _external_buffers(model, weights)
    graphs = model.children(2)
    require(len(graphs), "it has no graph")
    # Such options are found by their distance from the model's start, which `ordinary_head` moves.
    large_options = graphs.children(3).scalars(_OP_LARGE_OPTIONS, "<i8")
    require(np.isin(large_options, (0, 1)), "it has both external weights and an op's options outside its tables")

    tensors = graphs.children(0)
    tensors = tensors.select(np.flatnonzero(external_ids(tensors)))
    empty_buffers = np.flatnonzero(buffer_sizes(model, len(data)) == 0)
    require(np.isin(tensors.scalars(2, "<u4"), empty_buffers), "a weight is both in the graph and external")
    require(tensors.scalars(5, "u1") == 0, "an external weight is marked as a variable")
    ids = external_ids(tensors).tolist()
    require(listed.keys() >= set(ids), "a tensor's external buffer does not exist")

    offsets = [listed[each].offset for each in ids]
    lengths = _lengths_in_use(tensors, np.array([listed[each].length for each in ids], np.int64))
    return dict(zip(tensors.positions.tolist(), map(Slice, offsets, lengths.tolist()), strict=True))


def _external_buffers(model: Tables, weights: ByteRange | None) -> dict[int, Slice]:
    """The model's external buffers by their ids, once they are known to lie in `weights`."""
    buffers = model.children(_MODEL_EXTERNAL_BUFFERS)
    groups = model.children(_MODEL_GROUPS).strings(0)
    used = buffers.scalars(1, "<u4")
    require(used < len(groups), "an external buffer's group does not exist")
    for index, name in enumerate(groups):
        is_blank = not name and index not in used
        require(is_blank or name == GROUP.encode(), "it takes weights from outside the bundle")
    if weights is None:
        raise Flaw("its weights are external, but the bundle has no weights section for it")

    ids = buffers.scalars(0, "<u4").tolist()
    offsets = buffers.scalars(2, "<i8")
    lengths = buffers.scalars(3, "<i8")
    size = weights.end - weights.begin
    require(0 not in ids and len(set(ids)) == len(ids), "an external buffer has no id of its own")
    require(set(buffers.strings(4)) <= {b"", PACKING.encode()}, "an external weight is packed in an unknown way")
    require((offsets >= 0) & (lengths >= 0) & (lengths <= size - offsets), "a weight runs past its weights section")
    require((weights.begin + offsets) % ALIGNMENT == 0, f"an external weight is not aligned to {ALIGNMENT} bytes")
    return dict(zip(ids, map(Slice, offsets.tolist(), lengths.tolist()), strict=True))


def _lengths_in_use(tensors: Tables, lengths: Numbers) -> Numbers:
    """An external buffer may be longer than its tensor, but an ordinary one must fit exactly."""
    counts = element_counts(tensors)
    require(np.isfinite(counts) & (counts >= 0), "a tensor has an impossible shape")
    needed = np.ceil(counts / 8 * TYPE_BITS[tensors.scalars(1, "u1")])
    needed[tensors.child(6).parents] = 0  # a sparse tensor holds only some of its values
    require((lengths >= needed) & (lengths > 0), "a weight has fewer bytes than its shape needs")
    return np.where(needed > 0, needed.astype(np.int64), lengths)


def ordinary_head(data: memoryview, slices: dict[int, Slice], graph_at: int, weights_at: int) -> bytes:
    """Build the head of a model whose external tensors have ordinary buffers. It shares all else with `data`.

    `data` and the weights section must lie `graph_at` and `weights_at` bytes after the head's end.
    """
    overlay = Overlay(data, gap=graph_at)
    model = Tables.root(data)
    graphs = model.children(2)
    tensors = graphs.children(0)

    # Tensors with the same bytes get one buffer, so that XNNPACK packs those bytes once for all signatures.
    distance = weights_at - graph_at
    buffers = {each: overlay.buffer(distance + each.offset, each.length) for each in sorted(set(slices.values()))}
    positions, first_uses = np.unique(tensors.positions, return_index=True)  # subgraphs may share a tensor's table
    external = tensors.select(first_uses[np.isin(positions, list(slices))])
    places = external.positions.tolist()
    rewritten = _write_tensors(overlay, external, [buffers[slices[place]] for place in places])

    replacements = dict(zip(overlay.kept_tables(external), rewritten, strict=True))
    references = np.array([replacements.get(old, old) for old in overlay.kept_tables(tensors)], np.int64)
    lists = np.split(references, graphs.lengths(0, 4).cumsum()[:-1])
    subgraphs = [
        overlay.table("SubGraph", Tensors=overlay.tables(listed), **fields)
        for listed, fields in zip(lists, _kept_fields(overlay, graphs, _SUBGRAPH_REFERENCES), strict=True)
    ]
    return overlay.finish(overlay.kept_tables(model.children(1)), subgraphs, overlay.kept_tables(model.children(7)))


def _write_tensors(overlay: Overlay, tensors: Tables, buffers: list[int]) -> list[int]:
    """Write these tensors again, each with an ordinary buffer in place of its external one."""
    types = tensors.scalars(1, "i1").tolist()
    ranked = tensors.scalars(8, "u1").astype(bool).tolist()
    kept = _kept_fields(overlay, tensors, _TENSOR_REFERENCES)
    return [
        overlay.table("Tensor", Type=dtype, Buffer=buffer, HasRank=has_rank, **fields)
        for dtype, buffer, has_rank, fields in zip(types, buffers, ranked, kept, strict=True)
    ]


def _kept_fields(overlay: Overlay, tables: Tables, fields: dict[str, int]) -> list[dict[str, int | None]]:
    """For each table, references to what these fields of it refer to."""
    columns = [overlay.kept_fields(tables, field) for field in fields.values()]
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
