"""The inaudible mark that Chatterbox's makers put on its speech. Their watermarker needs torch, so it is an extra."""

import contextlib
import functools
import importlib
import importlib.util
import io
import logging
import threading
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LOG = logging.getLogger("edge")
_LOCK = threading.Lock()


def is_ready() -> bool:
    """Whether speech can be watermarked. If it cannot, the first call logs why."""
    with _LOCK:
        return _watermarker() is not None


def apply(samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
    """Return the samples with the watermark, or unchanged if there is no watermarker."""
    if not is_ready():
        return samples
    padded = np.pad(samples, (0, rate // 10))  # the watermarker drops what does not fill its last frame
    marked = _watermarker().apply_watermark(padded, sample_rate=rate)
    return np.asarray(marked[: len(samples)], np.float32).clip(-1, 1)


@functools.cache
def _watermarker() -> Any:
    reason = "the makers' watermarker is not installed"
    if importlib.util.find_spec("perth"):
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():  # it prints as it loads
                warnings.simplefilter("ignore")
                return importlib.import_module("perth.perth_net").PerthImplicitWatermarker()
        except (ImportError, OSError, RuntimeError) as error:
            reason = f"the makers' watermarker does not load ({error})"
    _LOG.warning("this speech has no watermark, as %s: pip install 'edge-lm[watermark]'", reason)
    return None
