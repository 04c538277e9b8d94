"""What the mixers with a state of fixed size share: the call's chunk of tokens, and the causal convolution.

Such a layer is a function `(pool, spec, x, states, chunk) -> (output, states)`, listed in `mixers.py`.
`x` is [1, T, D], and the states come and go in the order of the spec's `state_shapes`. If the chunk has a
`prefix`, they are followed by the same states as they are after only that.
"""

from dataclasses import dataclass, field

import numpy as np

from converters import specs
from converters.graph import DType, Tensor, constant, ops
from converters.layers.segments import Segments
from converters.quantize import ConstantPool

_TIME_AXIS = 2  # of a convolution's state, which is [1, 1, taps - 1, channels]


@dataclass(frozen=True)
class Chunk:
    """The tokens of one call. Any padding follows the real ones, of which there is at least one.

    The padding's rows are finite but arbitrary. Their outputs are never read, and they must not change a state.
    """

    is_real: Tensor | None = None  # [1, T, 1], with 1 for a token and 0 for padding; None if there is never padding
    real_count: Tensor | None = None  # [1], in int32
    is_one_token: bool = False  # T is 1 and is never resized, so a layer may take a cheaper form
    segments: Segments = field(default_factory=Segments)  # for a scan; by default, of a T that is never resized
    prefix: "Chunk | None" = None  # the same call with fewer real tokens, and maybe none

    @property
    def ends(self) -> list["Chunk"]:
        """The chunks after which a layer gives its states."""
        return [self, self.prefix] if self.prefix else [self]

    @classmethod
    def padded(cls, positions: Tensor) -> "Chunk":
        """Both runtimes give padding the position 0, which a real token has only if it is the call's first."""
        after_start = ops.reshape(ops.minimum(positions, 1), [1, 1, -1, 1])
        after_start = ops.cast(after_start, DType.FLOAT32)  # YNNPACK loses the rank of a cast that is then reshaped
        is_first = ops.relu(ops.one_minus(ops.indices(after_start, 2)))
        return cls.of_rows(ops.maximum(after_start, is_first))

    @classmethod
    def of_rows(cls, is_real: Tensor) -> "Chunk":
        """`is_real` is [1, 1, T, 1]."""
        real_count = ops.cast(ops.reshape(ops.total(is_real, 2), [1]), DType.INT32)
        return cls(ops.reshape(is_real, [1, -1, 1]), real_count)


def causal_convolution(
    pool: ConstantPool, spec: specs.CausalConvolution, x: Tensor, state: Tensor, chunk: Chunk
) -> tuple[Tensor, list[Tensor]]:
    """Convolve each channel of [1, T, C] along time. `state` has the rows before `x`.

    Return the result, and the state at each of the chunk's `ends`.
    """
    taps, channels = spec.weight.shape
    rows = ops.concat([state, ops.reshape(x, [1, 1, -1, channels])], _TIME_AXIS)
    y = ops.convolve_channels(rows, pool.exact(spec.kernel))
    y = ops.reshape(y, [1, -1, channels])
    if spec.bias:
        y = ops.add(y, pool.exact(spec.bias))
    return y, [_last_real_rows(rows, taps - 1, end) for end in chunk.ends]


def _last_real_rows(rows: Tensor, count: int, chunk: Chunk) -> Tensor:
    """`rows` has that many of earlier calls, and then the chunk's."""
    if chunk.real_count is None:
        return ops.slice_of(rows, _TIME_AXIS, -count, None)
    return ops.gather(rows, ops.add(constant(np.arange(count), DType.INT32), chunk.real_count), _TIME_AXIS)
