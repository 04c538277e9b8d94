"""Mixes a clip's channels down to one."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STEP = 4096  # the channels' polarities are judged again after this many samples
_MEMORY_S = 2.0  # how long a sound counts towards the channels' covariance
_INVERTED = -0.5  # a channel whose correlation with the others is below this counts as inverted


class Downmix:
    """Takes the mean of the channels, a block at a time.

    A miswired cable or an editor can invert one channel, which would cancel another in a plain mean. So a channel that
    mirrors those before it is inverted back, until it agrees with them again.
    """

    def __init__(self, channels: int, rate: int) -> None:
        self.channels = channels
        self._rate = rate
        self._signs = np.ones(channels)
        self._covariance = np.zeros((channels, channels))

    def mix(self, block: NDArray[Any]) -> NDArray[np.float32]:
        """Mix a block of [samples, channels], which holds floats, or integers over the range of their type."""
        values = block.astype(np.float64)
        if block.dtype.kind != "f":
            values /= 2.0 ** (8 * block.dtype.itemsize - 1)
        if block.dtype.kind == "u":
            values -= 1
        if self.channels > 1:
            for start in range(0, len(values), _STEP):
                step = values[start : start + _STEP]
                self._update_signs(step)
                step *= self._signs
        mono: NDArray[np.float32] = values.mean(axis=1).astype(np.float32)
        return mono

    def _update_signs(self, step: NDArray[np.float64]) -> None:
        centred = step - step.mean(axis=0)
        self._covariance *= math.exp(-len(step) / self._rate / _MEMORY_S)
        self._covariance += centred.T @ centred
        earlier_variance = self._covariance[0, 0]  # of the sum of the channels so far
        for channel in range(1, self.channels):
            variance = self._covariance[channel, channel]
            shared = self._signs[:channel] @ self._covariance[:channel, channel]
            if shared > 0:
                self._signs[channel] = 1
            elif shared < _INVERTED * np.sqrt(earlier_variance * variance):
                self._signs[channel] = -1
            earlier_variance += variance + 2 * self._signs[channel] * shared
