"""What a request's pictures and clips may take while they are decoded."""

import base64

import numpy as np
import openai
import pytest
from PIL import Image

from edge.media import audio
from tests.support.media_files import recorded, saved
from tests.support.server_requests import audio_part, image_part


def square(kind, **options):
    data = saved(Image.new("RGB", (100, 100)), kind, **options)
    return image_part(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def test_the_hungriest_decoders_own_memory_counts_once(serve, omni):
    """Each picture takes 40,000 bytes."""
    server = serve(omni, media_bytes=200_000)
    assert server.chat([square("WEBP"), square("WEBP")], max_tokens=1).choices
    for hungry, others in ((square("WEBP"), 2), (square("JPEG", progressive=True), 3)):
        with pytest.raises(openai.APIStatusError, match="max-media-mb"):
            server.chat([hungry, *[square("JPEG")] * others])


def test_f7_a_clip_that_cannot_fit_is_not_decoded(serve, omni, monkeypatch):
    data = recorded(np.zeros(600 * 16_000, np.int16), kind="FLAC")
    monkeypatch.delattr(audio, "_decode")
    with pytest.raises(openai.BadRequestError, match="lasts 600 s") as refusal:
        serve(omni).chat([audio_part(base64.b64encode(data).decode())])
    assert refusal.value.code == "context_length_exceeded"
