"""Parts of requests to the server."""

import io

import numpy as np
import soundfile

from tests.support.multimodal import OMNI
from tests.support.whisper import RATE, sound

ASK = "Who is there?"
PICTURE, CLIP = OMNI.parent / "image.png", OMNI.parent / "audio.wav"
DRAWN = {"max_tokens": 12, "temperature": 1.5, "seed": 3}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def wav(seconds):
    soundfile.write(file := io.BytesIO(), np.concatenate([sound(1)] * seconds), RATE, format="WAV")
    return "clip.wav", file.getvalue()
