"""The inputs of a signature that is being built."""

from collections.abc import Sequence

from converters.graph import DType, Tensor, placeholder


class SignatureInputs(dict[str, Tensor]):
    """Placeholders by name. The file lists them in the order in which they were added."""

    def declare(self, name: str, shape: Sequence[int], dtype: DType = DType.FLOAT32) -> Tensor:
        """Add an input, and return its placeholder."""
        self[name] = placeholder(shape, dtype)
        return self[name]
