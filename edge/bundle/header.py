"""The start of a .litertlm file: a preamble of fixed size, and then a flatbuffer that lists the sections."""

import enum
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
from litert_lm_builder import litertlm_header_schema_py_generated as schema

from edge.bundle import names
from edge.bundle.mapping import ByteRange
from edge.errors import BundleError

MAGIC = b"LITERTLM"
PREAMBLE = struct.Struct("<8s3I4xQ")  # magic, version, end of the header
_VERSION = (1, 7, 0)


class Kind(enum.IntEnum):
    """The section types that edge-lm reads or writes."""

    DATA = schema.AnySectionDataType.GenericBinaryData
    GRAPH = schema.AnySectionDataType.TFLiteModel
    WEIGHTS = schema.AnySectionDataType.TFLiteWeights
    SENTENCEPIECE = schema.AnySectionDataType.SP_Tokenizer
    LLM_METADATA = schema.AnySectionDataType.LlmMetadataProto
    TOKENIZER = schema.AnySectionDataType.HF_Tokenizer_Zlib
    EXECUTOR_METADATA = schema.AnySectionDataType.ExecutorMetadataProto


LABELS: Mapping[int, str] = {
    Kind.DATA: "data",
    Kind.GRAPH: "graph",
    Kind.WEIGHTS: "weights",
    Kind.SENTENCEPIECE: "SentencePiece tokenizer",
    Kind.LLM_METADATA: "model metadata",
    Kind.TOKENIZER: "tokenizer",
    Kind.EXECUTOR_METADATA: "executor metadata",
}


@dataclass(frozen=True)
class Section:
    """Where one part of a bundle lies."""

    kind: int
    items: Mapping[str, str]
    begin: int
    end: int

    @property
    def name(self) -> str:
        """The name that tells this section from others of its kind."""
        default = names.DECODER if self.kind in (Kind.GRAPH, Kind.WEIGHTS) else self.items.get("name", "")
        return self.items.get("model_type", default).lower()

    @property
    def span(self) -> ByteRange:
        return ByteRange(self.begin, self.end)

    @property
    def label(self) -> str:
        """How a message names this section."""
        return f"{self.name} {LABELS.get(self.kind, f'type {self.kind}')}".strip()


def encode(sections: Sequence[Section], system_items: Mapping[str, str]) -> bytes:
    """The start of a bundle: the preamble and the header."""
    system = schema.SystemMetadataT(_pairs(system_items))
    entries = [schema.SectionObjectT(_pairs(each.items), each.begin, each.end, each.kind) for each in sections]
    builder = flatbuffers.Builder()
    builder.Finish(schema.LiteRTLMMetaDataT(system, schema.SectionMetadataT(entries)).Pack(builder))
    header = bytes(builder.Output())
    return PREAMBLE.pack(MAGIC, *_VERSION, PREAMBLE.size + len(header)) + header


def _pairs(items: Mapping[str, str]) -> list[Any]:
    kind = schema.VData.StringValue
    return [schema.KeyValuePairT(key, kind, schema.StringValueT(value)) for key, value in items.items()]


def read_end(path: Path, preamble: bytes) -> int:
    """Check the magic and the version, and return where the header ends."""
    if not preamble or not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise BundleError(f"{path} is not a .litertlm bundle: {_why_not_a_bundle(preamble)}")
    if len(preamble) < PREAMBLE.size:
        return PREAMBLE.size
    _, major, minor, patch, end = PREAMBLE.unpack(preamble)
    if major != _VERSION[0]:
        raise BundleError(f"{path} has container version {major}.{minor}.{patch}; edge-lm reads version 1")
    return int(end)


def _why_not_a_bundle(start: bytes) -> str:
    if not start:
        return "it is empty, with no header"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so fetch the file with `git lfs pull`"
    return "its header does not begin with LITERTLM. Make one from a checkpoint with `edge convert`"


def decode(header: bytes) -> tuple[list[Section], dict[str, str]]:
    """Return the sections of a header without its preamble, and the items of the system metadata."""
    root = schema.LiteRTLMMetaData.GetRootAs(header)
    listing = root.SectionMetadata()
    sections = []
    for entry in map(listing.Objects, range(listing.ObjectsLength())):
        items = _string_items(map(entry.Items, range(entry.ItemsLength())))
        sections.append(Section(entry.DataType(), items, entry.BeginOffset(), entry.EndOffset()))
    system = root.SystemMetadata()
    system_items = _string_items(map(system.Entries, range(system.EntriesLength()))) if system else {}
    return sections, system_items


def _string_items(pairs: Iterable[Any]) -> dict[str, str]:
    items = {}
    for pair in pairs:
        if pair.Key() is None:  # items share their layout, so one fault can empty them all, the checksums' too
            raise ValueError("an item has no key")
        if pair.ValueType() == schema.VData.StringValue:
            value = schema.StringValue()
            value.Init(pair.Value().Bytes, pair.Value().Pos)
            items[pair.Key().decode().lower()] = value.Value().decode()
    return items
