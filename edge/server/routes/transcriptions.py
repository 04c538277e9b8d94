"""/v1/audio/transcriptions and /v1/audio/translations"""

import dataclasses
import html
import re
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import FormData, UploadFile

from edge.decoding.options import one_of
from edge.media.inputs import Audio
from edge.server.failures import Failure
from edge.server.jobs import Job
from edge.server.served import Served
from edge.server.wire import event, json_response
from edge.speech.transcriber import transcribe
from edge.speech.transcript import Transcript

router = APIRouter()


def _brief(transcript: Transcript, seconds: float) -> dict[str, Any]:
    return {"text": transcript.text, "usage": {"type": "duration", "seconds": seconds}}


def _verbose(transcript: Transcript, seconds: float) -> dict[str, Any]:
    segments = [{"id": index, **dataclasses.asdict(segment)} for index, segment in enumerate(transcript.segments)]
    return {**_brief(transcript, seconds), "language": transcript.language, "duration": seconds, "segments": segments}


def _vtt(transcript: Transcript) -> str:
    """SubRip's cues, with a point before the milliseconds and with text that cannot pass for tags."""
    segments = tuple(dataclasses.replace(cue, text=html.escape(cue.text, quote=False)) for cue in transcript.segments)
    cues = dataclasses.replace(transcript, segments=segments).srt()
    return "WEBVTT\n\n" + re.sub(r"(?m)^.* --> .*$", lambda times: times[0].replace(",", "."), cues)


_FORMATS: dict[str, Callable[[Transcript, float], Response]] = {
    "json": lambda transcript, seconds: json_response(_brief(transcript, seconds)),
    "verbose_json": lambda transcript, seconds: json_response(_verbose(transcript, seconds)),
    "text": lambda transcript, _: PlainTextResponse(transcript.text + "\n"),
    "srt": lambda transcript, _: PlainTextResponse(transcript.srt()),
    "vtt": lambda transcript, _: PlainTextResponse(_vtt(transcript)),
}


@router.post("/v1/audio/transcriptions")
async def transcriptions(request: Request) -> Response:
    return await _create(request, translate=False)


@router.post("/v1/audio/translations")
async def translations(request: Request) -> Response:
    return await _create(request, translate=True)


async def _create(request: Request, *, translate: bool) -> Response:
    served = Served.of(request, "transcription")
    async with request.form(max_files=1) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            message = "file must be an upload in multipart/form-data: the server opens no URL or path"
            raise Failure(message, param="file")
        data = await file.read()
    render = _FORMATS[one_of(tuple(_FORMATS))("response_format", _text(form, "response_format") or "json")]
    language, streamed = _text(form, "language") or None, _text(form, "stream").lower() == "true"
    if "word" in form.getlist("timestamp_granularities[]"):
        raise Failure("there are times for segments, but not for words", param="timestamp_granularities")

    def work(job: Job) -> Response | None:
        audio, sent = Audio(data), 0

        def watch(text: str) -> None:
            nonlocal sent
            job.check()
            if streamed and text[sent:]:
                job.send(event({"type": "transcript.text.delta", "delta": text[sent:]}))
                sent = len(text)

        transcript = transcribe(served.model, audio, language=language, translate=translate, watch=watch)
        if not streamed:
            return render(transcript, audio.seconds)
        watch(transcript.text)
        job.send(event({"type": "transcript.text.done", "text": transcript.text}))
        return None

    return await served.jobs.run(request, work)


def _text(form: FormData, name: str) -> str:
    value = form.get(name)
    return value if isinstance(value, str) else ""
