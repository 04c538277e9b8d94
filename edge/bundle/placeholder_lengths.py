"""LiteRT-LM's rule for stored lengths that stand for any length up to themselves."""

import math

_LEAST = 11
_ROUND = 256


def is_placeholder(length: int) -> bool:
    """Whether LiteRT-LM takes this length for a placeholder, as it does any prime from 11 on."""
    return length >= _LEAST and all(length % factor for factor in range(2, math.isqrt(length) + 1))


def rounded(prime: int) -> int:
    """The length that LiteRT-LM gives a placeholder when none is asked for."""
    return prime // _ROUND * _ROUND or 1 << (prime.bit_length() - 1)
