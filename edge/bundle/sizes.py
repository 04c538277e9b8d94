"""How large a TFLite model's buffers and tensors are, for all of them at once."""

import numpy as np
from numpy.typing import NDArray

from edge.bundle.tables import Numbers, Tables, firsts, require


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


def has_dynamic_input(model: Tables) -> bool:
    """Whether an input of any signature has an axis that is declared to take any length."""
    graphs = model.children(2)
    inputs, input_graphs = graphs.numbers(1)
    is_entered = np.isin(input_graphs, model.children(7).scalars(4, "<u4"))
    numbers = firsts(graphs.lengths(0, 4))[input_graphs] + inputs  # counted through all subgraphs
    declared, owners = graphs.children(0).numbers(7)
    return bool(np.isin(numbers[is_entered], owners[declared < 0]).any())
