"""Attention masks, which are added to the scores: 0 where a token may look, and `BLOCKED` where it may not."""

from converters.graph import DType, Tensor, ops
from converters.graph.tensor import Op
from converters.layers import fp16

BLOCKED = -45824.0  # float16 holds it too


def layer_mask(
    mask: Tensor, positions: Tensor, window: int | None, group: int, *, context: int, fp16_safe: bool
) -> Tensor:
    """Make a layer's mask from the call's: apply its window if that is shorter than the context, and group it."""
    if window and window < context:
        mask = window_mask(mask, positions, window, fp16_safe=fp16_safe)
    return group_mask(mask, group)


def window_mask(mask: Tensor, positions: Tensor, window: int, *, fp16_safe: bool) -> Tensor:
    """Block what lies `window` or more tokens back, besides what `mask` blocks."""
    if fp16_safe:
        too_old = fp16.columns_before(mask, ops.sub(positions, window - 1))
    else:
        slots = ops.indices(ops.narrow(mask, 2, 0, 1), 3)
        oldest = ops.sub(ops.cast(positions, DType.FLOAT32), window - 1)
        oldest = ops.reshape(oldest, [1, 1, -1, 1])
        too_old = ops.clamp(ops.sub(oldest, slots), 0, 1)
    return ops.minimum(mask, ops.mul(too_old, BLOCKED))


def group_mask(mask: Tensor, group: int) -> Tensor:
    """Repeat the rows for the query heads that share keys, as `attend` needs: [1, 1, T, S] to [1, 1, H/G * T, S]."""
    if group > 1 and isinstance(mask.source, Op):
        return ops.tile(mask, 2, group)  # where YNNPACK joins a computed tensor to itself, it fills only one copy
    return ops.concat([mask] * group, 2)
