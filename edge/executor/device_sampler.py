"""Draws tokens on the GPU, from logits that stay there."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.backends import BoundCall, DeviceTensor, allocate, device, logs
from edge.backends.gpu import GpuModel, GpuTensors, delegate_options
from edge.bundle import names
from edge.bundle.signatures import TensorInfo
from edge.errors import BackendError

MOST_TOP_K = 1024  # the GPU's kernel takes a pass over the logits for every four of k

_LOG = logging.getLogger("edge")


class Draw(NamedTuple):
    """A token, with weights that are its probability and others' but for one factor. The likeliest token's is 1."""

    token: int
    weight: float
    likelier: float  # of all the tokens that weigh more
    whole: float  # of all that top-k leaves


class DrawSettings(NamedTuple):
    """The token is the one at `fraction` of the total weight of those that weigh more than `floor`."""

    inverse_temperature: float = 1.0
    top_k: int = 1  # 0 is off
    min_p: float = 0.0
    floor: float = 0.0
    fraction: float = 0.0


class DeviceToken:
    """A decoder's input for one token. After a draw it holds that token already, which then need not be sent."""

    def __init__(self) -> None:
        self.tensor = DeviceTensor((1, 1), "int32")
        self.held: int | None = None

    def set(self, token: int) -> None:
        if token != self.held:
            self.held = None  # in case the write is interrupted
            self.tensor.write(np.full((1, 1), token, np.int32))
            self.held = token


class DeviceLogits:
    """The logits that a step has left on the GPU. They are valid until its next call."""

    def __init__(self, tensor: DeviceTensor, token: DeviceToken) -> None:
        self._tensor = tensor
        self._token = token
        self._settings = allocate((1, 1, 1, len(DrawSettings._fields)), "float32")
        self._outcome = allocate((1, 1, 1, len(Draw._fields)), "float32")
        self._calls: dict[int, BoundCall] = {}

    @property
    def vocabulary_size(self) -> int:
        return self._tensor.shape[-1]

    def read(self) -> NDArray[np.float32]:
        """Copy them to the host."""
        return np.asarray(self._tensor.read()[0, 0], np.float32)

    def draw(self, settings: DrawSettings) -> Draw | None:
        """Returns None if the logits are not all numbers, or if this GPU cannot run the sampler."""
        call = self._call_for(settings.top_k)
        if call is None:
            return None
        self._settings[...] = settings
        self._token.held = None
        call()
        token, weight, likelier, whole = self._outcome.ravel().tolist()
        if not (math.isfinite(whole) and weight > 0):
            return None
        self._token.held = int(token)
        return Draw(int(token), weight, likelier, whole)

    def _call_for(self, top_k: int) -> BoundCall | None:
        """A graph serves each k up to a power of two, so that few are ever compiled."""
        most = min(1 << (top_k - 1).bit_length(), self.vocabulary_size) if top_k else 0
        if most not in self._calls:
            compiled = _compile(device.runtime(), self.vocabulary_size, self._tensor.dtype.name, most)
            if compiled is None:
                return None
            model, signature = compiled
            inputs: GpuTensors = {names.LOGITS: self._tensor, names.DRAW_SETTINGS: self._settings}
            outputs: GpuTensors = {names.TOKENS: self._token.tensor, names.DRAW_OUTCOME: self._outcome}
            self._calls[most] = functools.partial(model.run, signature, model.bind(signature, inputs, outputs))
        return self._calls[most]


@dataclass(frozen=True)
class _SamplerSignature:
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    index: int = 0


@functools.lru_cache(maxsize=16)
def _compile(
    _runtime: device.Runtime, vocabulary_size: int, logits_type: str, most_top_k: int
) -> tuple[GpuModel, _SamplerSignature] | None:
    """The graph computes in float32 whatever the decoder does, as float16 cannot count the tokens.

    It serves only the tensors of the build of LiteRT that compiled it, so that is a part of the cache's key.
    """
    from converters.networks.sampler import sampler_signature, serialized

    built = sampler_signature(vocabulary_size, logits_type, most_top_k)
    inputs, outputs = (
        {name: TensorInfo(tensor.shape, tensor.dtype.name.lower()) for name, tensor in side.items()}
        for side in (built.inputs, built.outputs)
    )
    options = delegate_options("fp32", share_constants=False)
    try:
        with logs.collect([]):
            model = GpuModel(memoryview(serialized(built)), options, [names.DRAW])
    except BackendError as error:
        _LOG.warning("this GPU cannot run the sampler (%s), so tokens are chosen on the CPU", error)
        return None
    return model, _SamplerSignature(inputs, outputs)
