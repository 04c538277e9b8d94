"""/v1/audio/speech"""

import base64
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from edge.bundle.voice import Voice
from edge.decoding.options import EXAGGERATION, GUIDANCE_WEIGHT
from edge.media import recording
from edge.server import fields, spellings
from edge.server.callers import Caller, salt_of
from edge.server.errors import Failure, unsupported
from edge.server.queue import Job
from edge.server.served import Served
from edge.server.wire import event
from edge.speech import watermark
from edge.speech.spoken import joined
from edge.speech.synthesizer import Synthesizer

router = APIRouter()

_MOST_CHARACTERS = 4096  # as at OpenAI
# Apps send OpenAI's names unasked, so each stands for the built-in voice.
_BUILT_IN = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905


class _Named(msgspec.Struct):
    id: str


class _Body(Caller):
    input: Annotated[str, msgspec.Meta(max_length=_MOST_CHARACTERS)]
    voice: str | _Named = "default"
    response_format: str = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    speed: float = 1.0
    instructions: str = ""
    exaggeration: float = EXAGGERATION
    guidance_weight: float = GUIDANCE_WEIGHT


@router.post("/v1/audio/speech")
async def speech(request: Request) -> Response:
    served = Served.of(request, "speech")
    body, options = fields.read(await request.body(), _Body, spellings.SPEECH)
    form, voice = _checked_format(body), _voice(served, body.voice if isinstance(body.voice, str) else body.voice.id)
    as_events, media_type = body.stream_format == "sse", recording.FORMATS[form][2]
    model = served.model.view(salt_of(request, body))

    def work(job: Job) -> Response | None:
        def send(data: bytes) -> None:
            job.send(
                event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()}) if as_events else data
            )

        fields.checked(served.options, options)
        speaker = Synthesizer(model, served.options, options, job.check)
        passages = speaker.speak(body.input, voice or speaker.voice(None), body.exaggeration, body.guidance_weight)
        job.headers["X-Watermarked"] = str(watermark.is_ready()).lower()
        job.media_type, parts = job.media_type if as_events else media_type, []
        for part in passages:
            parts.append(part)
            if form == "pcm":
                send(recording.encoded(part.samples, part.sample_rate, form))
        whole = joined(parts)
        if form != "pcm":
            data = recording.encoded(whole.samples, whole.sample_rate, form)
            if not as_events:
                return Response(data, headers=job.headers, media_type=media_type)
            send(data)
        if as_events:
            counts = {"input_tokens": whole.stats.prefill_tokens, "output_tokens": len(whole.token_ids)}
            job.send(event({"type": "speech.audio.done", "usage": {**counts, "total_tokens": sum(counts.values())}}))
        return None

    return await served.jobs.run(request, work)


def _checked_format(body: _Body) -> str:
    for name, given in {"speed": body.speed != 1, "instructions": body.instructions}.items():
        if given:
            raise unsupported(name, "use exaggeration and guidance_weight")
    return fields.chosen("response_format", body.response_format, recording.FORMATS)


def _voice(served: Served, name: str) -> Voice | None:
    if name not in served.voices and name not in _BUILT_IN:
        known = ", ".join(["default", *served.voices])
        raise Failure(f"there is no voice {name!r:.80}: choose {known}, or serve more with --voice", param="voice")
    return served.voices.get(name)
