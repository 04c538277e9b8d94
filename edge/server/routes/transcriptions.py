"""/v1/audio/transcriptions and /v1/audio/translations"""

import dataclasses
import html
import itertools
import re
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import FormData, UploadFile

from edge.server import fields, languages, spellings
from edge.server.errors import Failure
from edge.server.media import MediaLoader
from edge.server.queue import Job
from edge.server.served import Served
from edge.server.wire import event, json_response
from edge.speech.transcriber import SegmentOrigin, transcribe
from edge.speech.transcript import Segment, Transcript

router = APIRouter()

_STREAMED = ("json", "text")
_FORMATS = (*_STREAMED, "verbose_json", "srt", "vtt")
_MOST_FIELDS = 256


def _response(transcript: Transcript, origins: list[SegmentOrigin], form: str, seconds: float, task: str) -> Response:
    if not form.endswith("json"):
        return PlainTextResponse(
            transcript.text + "\n" if form == "text" else transcript.srt() if form == "srt" else _vtt(transcript)
        )
    body: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": seconds}}
    if form == "verbose_json":
        segments = list(map(_segment, itertools.count(), transcript.segments, origins))
        code = "en" if task == "translate" else transcript.language or ""
        language = languages.NAMES.get(code, code)
        body |= {"task": task, "language": language, "duration": seconds, "segments": segments}
    return json_response(body)


def _segment(index: int, segment: Segment, origin: SegmentOrigin) -> dict[str, Any]:
    return {
        "id": index,
        "seek": origin.frame,
        **dataclasses.asdict(segment),
        "tokens": origin.token_ids,
        "temperature": origin.reading.temperature,
        "avg_logprob": origin.reading.logprob,
        "compression_ratio": origin.reading.compression,
        "no_speech_prob": origin.reading.no_speech,
    }


def _vtt(transcript: Transcript) -> str:
    """SubRip's cues, with a point before the milliseconds and with text that cannot pass for tags."""
    segments = tuple(dataclasses.replace(cue, text=html.escape(cue.text, quote=False)) for cue in transcript.segments)
    cues = dataclasses.replace(transcript, segments=segments).srt()
    return "WEBVTT\n\n" + re.sub(r"(?m)^.* --> .*$", lambda times: times[0].replace(",", "."), cues)


@router.post("/v1/audio/transcriptions")
async def transcriptions(request: Request) -> Response:
    return await _create(request, "transcribe")


@router.post("/v1/audio/translations")
async def translations(request: Request) -> Response:
    return await _create(request, "translate")


async def _create(request: Request, task: str) -> Response:
    served = Served.of(request, "transcription")
    async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            message = "file must be an upload in multipart/form-data: the server opens no URL or path"
            raise Failure(message, param="file")
        data = await file.read()
    _check_supported(form, spellings.TRANSLATION if task == "translate" else spellings.TRANSCRIPTION)
    (response_format, streamed), language = _format(form), _language(form)

    def work(job: Job) -> Response | None:
        audio, sent = MediaLoader(served, job).clip(data, "file"), 0

        def watch(text: str) -> None:
            nonlocal sent
            job.check()
            if streamed and text[sent:]:
                job.send(event({"type": "transcript.text.delta", "delta": text[sent:]}))
                sent = len(text)

        origins: list[SegmentOrigin] = []
        transcript = transcribe(
            served.model, audio, language=language, translate=task == "translate", watch=watch, trace=origins.append
        )
        if not streamed:
            return _response(transcript, origins, response_format, audio.seconds, task)
        watch(transcript.text)
        job.send(event({"type": "transcript.text.done", "text": transcript.text}))
        return None

    return await served.jobs.run(request, work)


def _check_supported(form: FormData, rules: spellings.FieldRules) -> None:
    for name, rule in rules.items():
        for text in _texts(form, name):
            rule(name, _value(text))


def _value(text: str) -> Any:
    """A form has only text, in which clients write numbers and switches too."""
    try:
        return msgspec.convert(text, bool | float, strict=False)
    except msgspec.ValidationError:
        return text


def _format(form: FormData) -> tuple[str, bool]:
    """The response's format, and whether it is streamed."""
    name = fields.chosen("response_format", _last(form, "response_format", "json"), _FORMATS)
    streamed = fields.chosen("stream", _last(form, "stream", "false").lower(), ("true", "false")) == "true"
    if streamed and name not in _STREAMED:
        raise Failure(f"a stream has only the text, so it cannot be {name}: leave out one of the two", param="stream")
    return name, streamed


def _language(form: FormData) -> str | None:
    if len(given := {*_texts(form, "language"), *_texts(form, "languages")}) > 1:
        raise Failure("the request names several languages: give one, or none to detect it", param="languages")
    return next(iter(given), None)


def _last(form: FormData, name: str, default: str) -> str:
    return [default, *_texts(form, name)][-1]


def _texts(form: FormData, name: str) -> list[str]:
    """Clients write a list's name with brackets or without."""
    return [value for key in (name, f"{name}[]") for value in form.getlist(key) if isinstance(value, str) and value]
