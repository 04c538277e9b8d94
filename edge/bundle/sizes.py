"""How large a TFLite model's buffers and tensors are, for all of them at once."""

import numpy as np
from numpy.typing import NDArray

from edge.bundle.tables import Numbers, Tables, require


def buffer_sizes(model: Tables, end: int) -> Numbers:
    """The bytes in each buffer. Raises Flaw if one runs past `end`, which is the size of the model's file."""
    buffers = model.children(4)
    inline = buffers.lengths(0, 1)
    offsets = buffers.scalars(1, "<i8")
    sizes = buffers.scalars(2, "<i8")
    require((offsets >= 0) & (sizes >= 0) & (sizes <= end - offsets), "its weights run past its end")
    return np.where(offsets > 1, sizes, inline)


def element_counts(tensors: Tables) -> NDArray[np.float64]:
    """The product of each tensor's shape. It is a float, which a damaged shape cannot wrap round."""
    sizes, owners = tensors.numbers(0)
    counts = np.ones(len(tensors))
    with np.errstate(over="ignore", invalid="ignore"):
        np.multiply.at(counts, owners, sizes.astype(float))
    return counts
