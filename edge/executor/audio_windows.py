"""Takes a clip's frames through an audio encoder, a window at a time.

A streaming encoder hands each output to the next window's input of the same name, and its windows may overlap.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.executor.encoders import Embeddings, Tower

_FRAMES = ("audio", names.MEL, "segment_values")
_MASKS = ("segment_mask", names.MASK)
_STREAMING = "prev_"  # in the name of some input
_STARTS_TRUE = "prev_mask"  # every other input starts as zeros
_OVERLAP = "feature_state_0"  # has an element for each frame that two windows share


class Windows:
    def __init__(self, tower: Tower, frame_step: int | None) -> None:
        self._tower, self._signature = tower, tower.signature_for(1)
        self._inputs, outputs = tower.inputs(self._signature), tower.outputs(self._signature)
        self._step = frame_step if tower.resizable else None
        self._frames = next((name for name in _FRAMES if name in self._inputs), "")
        if not self._frames or len(self._inputs[self._frames].shape) < 2:
            raise tower.refusal(f"has no input for frames, which is called one of {', '.join(_FRAMES)}")
        self._mask = next((name for name in _MASKS if name in self._inputs), None)
        self._real_rows = names.spelled(names.REAL_ROWS, outputs)
        self._length, self._rows = self._inputs[self._frames].shape[-2], tower.rows(self._signature)

        streams = not tower.has_adapter or any(_STREAMING in name for name in self._inputs)
        self._carried = (self._inputs.keys() & outputs.keys()) - {self._frames, self._mask} if streams else set()
        overlaps = streams and tower.has_adapter and _OVERLAP in self._inputs
        self._overlap = math.prod(self._inputs[_OVERLAP].shape) if overlaps else 0
        if self._overlap >= self._length:
            raise tower.refusal(f"takes {self._length} frames at a time, of which {self._overlap} overlap")
        self._frames_per_row = max(1, (self._length - self._overlap) // self._rows)
        self.independent = not (self._carried or self._overlap)  # whether a window can be encoded without the others
        self.marks_rows = self._real_rows is not None

    def cut(self, frames: int) -> list[range]:
        """Each window has a frame beyond its overlap."""
        starts = range(0, frames - self._overlap, self._length - self._overlap)
        return [range(start, min(start + self._length, frames)) for start in starts]

    def count(self, window: range) -> int:
        """The rows that follow from a window's length."""
        return min(self._rows, -(-len(window) // self._frames_per_row))

    def encode(self, features: NDArray[Any], windows: list[range], *, marked: bool = False) -> Embeddings:
        """From a fresh state. If `marked`, a window's rows end with the last that the encoder calls real."""
        state = {name: np.full(info.shape, name == _STARTS_TRUE, info.dtype) for name, info in self._inputs.items()}
        parts = []
        for window in windows:
            length = -(-len(window) // self._step) * self._step if self._step else self._length
            inputs = state | self._filled(features[window.start : window.stop], length)
            size = length // self._frames_per_row if self._step else None
            rows, found = self._tower.run(self._signature, inputs, size)
            state |= {name: found[name] for name in self._carried}
            real = len(np.trim_zeros(found[self._real_rows].ravel(), "b")) if marked and self._real_rows else None
            parts.append(rows[: self.count(window) if real is None else real])
        return np.concatenate(parts)

    def _filled(self, features: NDArray[Any], length: int) -> dict[str, NDArray[Any]]:
        padded = np.pad(features, ((0, length - len(features)), (0, 0)))
        inputs = {self._frames: padded[(None,) * (len(self._inputs[self._frames].shape) - 2)]}
        if self._mask:
            shape, dtype = self._inputs[self._mask]
            real = (np.arange(length) < len(features)).astype(dtype)
            inputs[self._mask] = real.reshape(shape if math.prod(shape) == length else (*[1] * (len(shape) - 1), -1))
        return inputs
