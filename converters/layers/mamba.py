"""Mamba-2. For each head and token: state = decay * state + outer(B, step * x), and y = C @ state + D * x.

Several tokens take the paper's chunked form, SSD. The heads share B and C, so their states lie side by side in one
matrix of [1, 1, N, heads * d], which one product reads or writes.
"""

from collections.abc import Sequence

import numpy as np

from converters import specs
from converters.graph import Tensor, constant, ops
from converters.layers.activations import ACTIVATIONS
from converters.layers.linear import linear, mix_groups
from converters.layers.norm import normalize
from converters.layers.recurrent import Chunk, causal_convolution
from converters.layers.scan import Decay, join_heads, outer_products, split_heads, time_steps
from converters.layers.segments import Masks
from converters.quantize import ConstantPool


def mamba2(
    pool: ConstantPool, spec: specs.Mamba2, x: Tensor, states: Sequence[Tensor], chunk: Chunk
) -> tuple[Tensor, list[Tensor]]:
    """Return the output for [1, T, D], and the new states."""
    gate_layer, convolved_layer, _ = spec.inputs
    convolution_state, state = states
    convolved = linear(pool, convolved_layer, x)
    convolved, convolution_state = causal_convolution(pool, spec.convolution, convolved, convolution_state, chunk)
    convolved = _as_one_head(ACTIVATIONS[spec.activation](convolved))
    values, b, c = ops.split(convolved, 3, [spec.heads * spec.head_size, spec.state_size, spec.state_size])
    values = split_heads(values, spec.heads)
    steps, log_decay = time_steps(pool, spec, x, chunk)
    written = ops.mul(values, steps)

    if chunk.is_one_token:
        y, state = _step(written, b, c, log_decay, state)
    else:
        results = []
        for masks, segment in chunk.segments.cut(written, b, c, log_decay):
            result, state = _scan(segment, state, masks)
            results.append(result)
        y = ops.concat(results, 2)

    y = join_heads(ops.add(y, ops.mul(values, pool.exact(spec.skip))))
    gate = ACTIVATIONS["silu"](linear(pool, gate_layer, x))
    y = normalize(pool, spec.norm, ops.mul(y, gate))
    return linear(pool, spec.output, mix_groups(pool, spec.mixing, y)), [convolution_state, state]


def _step(written: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the recurrence to one token."""
    state = _updated(state, ops.exp(log_decay), b, written)
    return split_heads(ops.matmul(c, state), written.shape[1]), state


def _scan(segment: Sequence[Tensor], state: Tensor, masks: Masks) -> tuple[Tensor, Tensor]:
    """Give a segment's results, [1, heads, T, d], and the state after it."""
    written, b, c, log_decay = segment
    decay = Decay(log_decay, masks)
    from_state = split_heads(ops.matmul(c, state), written.shape[1])
    from_state = ops.mul(from_state, decay.from_start)
    scores = ops.mul(decay.between, ops.matmul(c, b, transpose_b=True))
    from_segment = ops.matmul(scores, written)
    state = _updated(state, decay.whole, b, ops.mul(written, decay.to_end))
    return ops.add(from_state, from_segment), state


def _updated(state: Tensor, decay: Tensor, b: Tensor, written: Tensor) -> Tensor:
    """Multiply the state by each head's `decay`, [1, heads, 1, 1], and add what the tokens write, [1, heads, T, d]."""
    repeated = ops.fully_connected(decay, constant(np.ones([written.shape[3], 1])))
    by_column = ops.reshape(repeated, [1, 1, 1, state.shape[3]])
    return ops.add(ops.mul(state, by_column), outer_products(b, _as_one_head(join_heads(written))))


def _as_one_head(rows: Tensor) -> Tensor:
    return ops.reshape(rows, [1, 1, -1, rows.shape[2]])
