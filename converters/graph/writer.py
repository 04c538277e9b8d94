"""Writes signatures as one TFLite file: the flatbuffer first, then the weights, streamed piece by piece."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from converters.graph.flatbuffer import Encoder
from converters.graph.layout import WeightLayout, written_size
from converters.graph.rewrites import branches
from converters.graph.tensor import Signature, Tensor, WeightStream
from edge.bundle.container import BLOCK, Extent, Kind, next_block

_SLACK = 64  # kernels may read a few bytes past the last weight


@dataclass(frozen=True)
class TfliteModel:
    """The signatures of one TFLite file. Runtimes compile all that they see, so each may have a list of its own."""

    signatures: Sequence[Signature]
    for_litert_lm: Sequence[Signature] | None = None  # what other runtimes see in their place
    uncalled: Signature | None = None  # a subgraph of their model that follows the signatures, and is none
    guest: Sequence[Signature] | None = None  # another section's model, which shares weights with this one
    external: Collection[Tensor] = frozenset()  # the weights that lie in a section of their own, after the graph's

    @functools.cached_property
    def weights(self) -> set[Tensor]:
        signatures = [*self.signatures, *(self.for_litert_lm or ()), *(self.guest or ())]
        tensors = {tensor for subgraph in (*signatures, *branches(signatures)) for tensor in subgraph.tensors()}
        return {tensor for tensor in tensors if isinstance(tensor.source, WeightStream)}

    def extensions(self) -> dict[Tensor, Tensor]:
        """Map each weight that is only the first rows of another to that longer one, which is stored for both."""
        streams = {tensor: tensor.source for tensor in self.weights if isinstance(tensor.source, WeightStream)}
        return {stream.extends: tensor for tensor, stream in streams.items() if stream.extends}

    def weight_bytes(self) -> int:
        """Count the bytes that `write` will report to `advance`."""
        return sum(map(written_size, self.weights - self.extensions().keys()))

    def write(
        self, file: BinaryIO, advance: Callable[[int], None] = lambda _: None, *, hollow: bool = False
    ) -> list[Extent]:
        """Write from the file's position, leave it at the end of what was written, and return the sections' extents.

        With a guest, its model begins there and this one a block later. The guest's weights are the first of this
        model's, so each of its sections ends early. With `hollow`, the weights' places are left empty.
        """
        layout = WeightLayout(self.external, self.extensions())
        encoder = Encoder(layout)
        opening, head = encoder.encode(self.signatures, self.for_litert_lm, self.uncalled, self.guest)
        begin = file.tell()
        origin = begin + len(opening)
        graph_end = origin + encoder.end + _SLACK
        weights_begin = next_block(graph_end)
        file.write(opening)
        file.write(head)
        places = {} if hollow else encoder.places
        for tensor, place in places.items():
            values_origin = weights_begin if tensor in self.external else origin
            scales = _write_values(file, tensor, values_origin + place.values, advance)
            for offset, size in place.scales:
                file.seek(origin + offset)
                file.write(scales[:size])

        extents = []
        if self.guest:
            extents.append(Extent(Kind.GRAPH, begin, origin + encoder.guest_end + _SLACK, is_guest=True))
        extents.append(Extent(Kind.GRAPH, begin + BLOCK if self.guest else begin, graph_end))
        if size := encoder.guest_weights_size:
            extents.append(Extent(Kind.WEIGHTS, weights_begin, weights_begin + size + _SLACK, is_guest=True))
        if size := layout.section.size:
            extents.append(Extent(Kind.WEIGHTS, weights_begin, weights_begin + size + _SLACK))
        file.seek(extents[-1].end - _SLACK)
        file.write(bytes(_SLACK))
        return extents


def _write_values(file: BinaryIO, tensor: Tensor, values_at: int, advance: Callable[[int], None]) -> bytearray:
    """Stream a weight's values to this position, and return its scales."""
    assert isinstance(tensor.source, WeightStream)
    end = values_at + written_size(tensor)
    all_scales = bytearray()
    for values, scales in tensor.source.pieces():
        file.seek(values_at)
        values_at += file.write(np.ascontiguousarray(values).data)
        if scales is not None:
            all_scales += scales.tobytes()
        advance(values.nbytes)
    if values_at != end:
        raise ValueError(f"{tensor.name} gave {values_at - end:+} bytes for its shape {tensor.shape}")
    return all_scales
