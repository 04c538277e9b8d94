"""The image processor's settings that every vision tower needs."""

import typing
from collections.abc import Sequence

from converters.sources.config import Config
from edge.bundle import media

_HALVES = (0.5, 0.5, 0.5)


def require_size(processor: Config, key: str, needed: int, default: int) -> None:
    """Refuse a processor that would cut a picture otherwise than the model reads it."""
    if processor.size(key, default) != needed:
        raise processor.refuse(key, f"the model needs {needed}")


def read_normalisation(
    processor: Config, usual_mean: Sequence[float] = _HALVES, usual_deviation: Sequence[float] = _HALVES
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation of each colour channel."""
    if not processor.get("do_normalize", bool, True):
        return (0.0,) * 3, (1.0,) * 3
    mean = processor.numbers("image_mean", 3, usual_mean)
    deviation = processor.numbers("image_std", 3, usual_deviation)
    if min(deviation) <= 0:
        raise processor.refuse("image_std", "each should be above 0")
    return mean, deviation


def read_resampling(processor: Config, default: media.Resampling) -> media.Resampling:
    """The filter with which the image processor resizes. The processor must then scale the colours to 0..1."""
    processor.expect(do_resize=True, do_rescale=True, rescale_factor=1 / 255, do_center_crop=False)
    filters: tuple[media.Resampling, ...] = typing.get_args(media.Resampling)  # in the order of Pillow's numbers
    number = processor.get("resample", int, filters.index(default))
    if number not in range(len(filters)):
        raise processor.refuse("resample", "Pillow has no such filter")
    return filters[number]
