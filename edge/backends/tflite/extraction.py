"""Extracts a bundle's graph to a file of its own, since the Interpreter cannot map a part of a file.

An output that is an input with a slice written into it, as a KV cache is, is replaced by two small outputs: the slice,
and where it starts.
"""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edge import disk_cache
from edge.backends import native
from edge.backends.tflite.legacy import Repair, UnsupportedError
from edge.bundle.container import Bundle, Section
from edge.bundle.overlay import Overlay
from edge.bundle.tflite import op_codes, reading, schema, vector
from edge.errors import BundleError, StorageError
from edge.storage.files import replacing

# The suffixes that name those two outputs
UPDATE = ":update"
START = ":start"

_PIECE = 1 << 22
_REVISION = 2  # raise it when `rewrite_graph` changes, so that older files are made again
_SUBGRAPH_INPUTS_FIELD = 1
_SUBGRAPH_NAME_FIELD = 4
_LOG = logging.getLogger("edge")


def extract_graph(bundle: Bundle, section: Section, *, legacy: bool) -> Path | bytes:
    """Return the graph's file in the cache or, if that cannot be written, its contents.

    `legacy` makes the graph right for tflite-runtime.
    """
    entry = disk_cache.CacheEntry.of(
        disk_cache.GRAPH, str(bundle.path.resolve()), f"{section.name} {legacy} {bundle.edits}"
    )
    origin = [bundle.fingerprint, bundle.edits, _REVISION]
    if entry.is_fresh(origin):
        return entry.path
    try:
        with reading(bundle, section):
            pieces = rewrite_graph(bundle.view(section), legacy=legacy)
    except UnsupportedError as error:
        raise BundleError(
            f"tflite-runtime cannot run {bundle.path} correctly, as its {section.label} has {error}: convert the "
            "checkpoint with `edge convert --quantize int8` and a float KV cache, or install ai-edge-litert"
        ) from error
    try:
        native.encode_path(entry.path)
        disk_cache.remove_orphans()
        with replacing(entry.path) as draft, draft.open("wb") as file:
            file.writelines(pieces)
        entry.record(origin)
    except StorageError as error:
        _LOG.warning("%s. The weights are held in memory instead; EDGE_HOME sets the cache's folder", error)
        return b"".join(rewrite_graph(bundle.view(section), legacy=legacy))
    return entry.path


def rewrite_graph(data: memoryview, *, legacy: bool) -> Iterator[bytes]:
    """Return the contents of the new file, in pieces."""
    overlay = Overlay(data)
    model = overlay.model
    repair = Repair(overlay) if legacy else None
    graphs = vector(model, "Subgraphs")
    codes = vector(model, "OperatorCodes")
    updating = {i for i, code in enumerate(op_codes(model)) if code == schema.BuiltinOperator.DYNAMIC_UPDATE_SLICE}
    signatures: list[int] = []
    results: dict[int, list[int]] = {}
    for signature in vector(model, "SignatureDefs"):
        outputs = _outputs(signature, graphs[signature.SubgraphIndex()], updating)
        results.setdefault(signature.SubgraphIndex(), []).extend(outputs.values())
        signatures.append(_write_signature(overlay, signature, outputs))
    tables = [_write_subgraph(overlay, graph, results.get(index), repair) for index, graph in enumerate(graphs)]
    new_codes = repair.codes if repair else [overlay.kept(code) for code in codes]
    head = overlay.finish(new_codes, tables, signatures)
    rest = (bytes(data[start : start + _PIECE]) for start in range(0, len(data), _PIECE))
    return itertools.chain([head], rest)


def _outputs(signature: Any, graph: Any, updating: set[int]) -> dict[str, int]:
    """A signature's new outputs, with the index of each one's tensor. `updating` are DYNAMIC_UPDATE_SLICE's codes."""
    inputs = _tensor_indices(signature, "Inputs")
    outputs = _tensor_indices(signature, "Outputs")
    writes = {op.Outputs(0): vector(op, "Inputs") for op in vector(graph, "Operators") if op.OpcodeIndex() in updating}
    for name, tensor in list(outputs.items()):
        if tensor in writes and writes[tensor][0] == inputs.get(name):
            del outputs[name]
            _, outputs[name + UPDATE], outputs[name + START] = writes[tensor]
    return outputs


def _tensor_indices(signature: Any, side: str) -> dict[str, int]:
    return {entry.Name().decode(): entry.TensorIndex() for entry in vector(signature, side)}


def _write_signature(overlay: Overlay, signature: Any, outputs: dict[str, int]) -> int:
    entries = [overlay.table("TensorMap", Name=overlay.string(name), TensorIndex=i) for name, i in outputs.items()]
    return overlay.table(
        "SignatureDef",
        Inputs=overlay.tables([overlay.kept(entry) for entry in vector(signature, "Inputs")]),
        Outputs=overlay.tables(entries),
        SignatureKey=overlay.string(signature.SignatureKey().decode()),
        SubgraphIndex=signature.SubgraphIndex(),
    )


def _write_subgraph(overlay: Overlay, graph: Any, outputs: list[int] | None, repair: Repair | None) -> int:
    if repair:
        tensors, ops = repair.subgraph(graph)
    else:
        tensors = [overlay.kept(tensor) for tensor in vector(graph, "Tensors")]
        ops = [overlay.kept(op) for op in vector(graph, "Operators")]
    return overlay.table(
        "SubGraph",
        Tensors=overlay.tables(tensors),
        Inputs=overlay.kept_field(graph, _SUBGRAPH_INPUTS_FIELD),
        Outputs=overlay.numbers(list(dict.fromkeys(outputs)) if outputs else vector(graph, "Outputs")),
        Operators=overlay.tables(ops),
        Name=overlay.kept_field(graph, _SUBGRAPH_NAME_FIELD),
    )
