"""MobileNetV5, from a picture with colours from 0 to 1 to rows for the adapter. Its tensors are [1, H, W, channels]."""

from collections.abc import Sequence

from converters import specs
from converters.graph import Tensor, ops
from converters.layers.activations import ACTIVATIONS
from converters.layers.convolution import conv2d
from converters.layers.linear import linear
from converters.layers.norm import normalize
from converters.quantize import ConstantPool
from converters.specs.mobilenet import ConvNorm, InvertedResidual, MobileAttention


def encode_picture(pool: ConstantPool, spec: specs.MobileNet, image: Tensor) -> Tensor:
    x = _convolve(pool, spec.stem, image)
    outputs = []
    for stage in spec.stages:
        for block in stage:
            x = _attend(pool, block, x) if isinstance(block, MobileAttention) else _inverted_residual(pool, block, x)
        outputs.append(x)
    fine, coarse = outputs[-2:]
    fused = _convolve_in_turn(pool, spec.fusion, ops.concat([fine, _doubled(coarse)], 3))
    return normalize(pool, spec.norm, _pooled_rows(fused, spec.grid))


def _inverted_residual(pool: ConstantPool, spec: InvertedResidual, x: Tensor) -> Tensor:
    branch = _convolve_in_turn(pool, spec.convolutions, x)
    return ops.add(x, branch) if branch.shape == x.shape else branch


def _convolve_in_turn(pool: ConstantPool, convolutions: Sequence[ConvNorm], x: Tensor) -> Tensor:
    for convolution in convolutions:
        x = _convolve(pool, convolution, x)
    return x


def _convolve(pool: ConstantPool, spec: ConvNorm, x: Tensor) -> Tensor:
    """A convolution of single pixels is a linear layer, and so can be int8. Those hold nearly all the weights."""
    outputs, side, _, inputs = spec.weight.shape
    if side == 1:
        x = linear(pool, specs.Linear(spec.weight.reshaped(outputs, inputs), spec.bias), x)
    else:
        before = (side - spec.stride) // 2
        after = side - spec.stride - before
        x = ops.pad(x, {1: (before, after), 2: (before, after)})
        if spec.depthwise:
            x = ops.convolve_channels(x, pool.exact(spec.weight), spec.stride)
        else:
            x = conv2d(pool, specs.Convolution(spec.weight, spec.bias, (spec.stride, spec.stride)), x)
    x = normalize(pool, spec.norm, x)
    return ACTIVATIONS[spec.activation](x) if spec.activation else x


def _attend(pool: ConstantPool, spec: MobileAttention, x: Tensor) -> Tensor:
    """All heads read the same keys, so each head of each pixel is one more row of queries."""
    head_size = spec.key.weight.shape[0]
    normalized = normalize(pool, spec.norm, x)

    def project(layer: specs.Linear, pooling: ConvNorm | None = None) -> Tensor:
        pixels = _convolve(pool, pooling, normalized) if pooling else normalized
        return ops.reshape(linear(pool, layer, pixels), [1, 1, -1, head_size])

    scores = ops.matmul(project(spec.query), project(spec.key, spec.key_pooling), transpose_b=True)
    mixed = ops.matmul(ops.softmax(scores), project(spec.value, spec.value_pooling))
    return ops.add(x, linear(pool, spec.output, ops.reshape(mixed, [*x.shape[:3], -1])))


def _doubled(x: Tensor) -> Tensor:
    """Repeat each pixel in a square of four."""
    _, height, width, channels = x.shape
    wide = ops.reshape(ops.concat([x, x], 3), [1, height, 2 * width, channels])
    return ops.reshape(ops.concat([wide, wide], 2), [1, 2 * height, 2 * width, channels])


def _pooled_rows(x: Tensor, grid: int) -> Tensor:
    """Average squares of pixels, and return [1, grid * grid, channels]."""
    _, side, _, channels = x.shape
    square = side // grid
    across = ops.mean(ops.reshape(x, [1, side * grid, square, channels]), 2)
    down = ops.mean(ops.reshape(across, [grid, square, grid, channels]), 1)
    return ops.reshape(down, [1, grid**2, channels])
