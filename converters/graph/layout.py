"""Decides where each weight's values and block scales lie: after the flatbuffer, or in a section of their own."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from converters.graph.external import ExternalBuffer, WeightsSection, aligned
from converters.graph.tensor import DType, Tensor, WeightStream

_BITS = {DType.FLOAT32: 32, DType.FLOAT16: 16, DType.INT8: 8, DType.INT4: 4}


def stored_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * _BITS[tensor.dtype] // 8


def written_size(tensor: Tensor) -> int:
    """The rows that pad an int4 matrix have no values of their own. Any will do, so they lie over what follows it."""
    assert isinstance(tensor.source, WeightStream)
    plain = tensor.source.extends
    return stored_size(plain if plain and tensor.dtype == DType.INT4 else tensor)


def block_scales_size(tensor: Tensor, block: int) -> int:
    return 2 * math.prod(tensor.shape) // block


class BufferIndices(NamedTuple):
    """The indices of a weight's buffers in the flatbuffer. Buffer 0 is the empty one."""

    values: int
    block_scales: int


class WeightLayout:
    """Collects the buffers of a file while it is encoded, and then arranges them."""

    def __init__(self, external: Collection[Tensor], extensions: Mapping[Tensor, Tensor]) -> None:
        self.section = WeightsSection()
        self.buffers: dict[Tensor, BufferIndices] = {}  # of each stored weight
        self.rooms: dict[int, int] = {}  # the most bytes that any model reads of a buffer, by its index
        self.external = external
        self._extensions = extensions

    def stored(self, tensor: Tensor) -> Tensor:
        """The weight that is stored for this one: itself, or a longer one that begins with it."""
        return self._extensions.get(tensor, tensor)

    def external_buffer(self, tensor: Tensor) -> ExternalBuffer | None:
        return self.section.buffers.get(self.stored(tensor))

    def arrange(self, start: int) -> dict[int, int]:
        """Return each buffer's offset in the file, by its index."""
        sizes = {buffers.values: written_size(tensor) for tensor, buffers in self.buffers.items()}
        padded_scales = self._padded_scales()
        sizes |= padded_scales
        offsets = {}
        offset = aligned(start)
        for index in sorted(self.rooms, key=lambda index: index in padded_scales):
            offsets[index] = offset
            offset = aligned(offset + sizes.get(index, self.rooms[index]))
        return offsets

    def _padded_scales(self) -> dict[int, int]:
        """The buffers with the block scales of padded matrices, and how many bytes of each the real rows take.

        Padding needs scales that are valid, but any will do. So these buffers come last, in the order in which they are
        written, and each lies over the padding of the one before.
        """
        sizes = {}
        for tensor, (_, scales) in self.buffers.items():
            stream = tensor.source
            if isinstance(stream, WeightStream) and stream.extends and stream.block:
                sizes[scales] = block_scales_size(stream.extends, stream.block)
        return sizes
