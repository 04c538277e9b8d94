"""The routes /v1/audio/transcriptions and /v1/audio/translations, which turn an uploaded clip into text."""

import dataclasses
import html
import itertools
import re
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import FormData, UploadFile

from edge.bundle import languages
from edge.server import fields, spellings
from edge.server.errors import APIError
from edge.server.media import MediaLoader
from edge.server.queue import Job
from edge.server.served import Catalog
from edge.server.wire import event, json_response
from edge.speech.transcriber import SegmentOrigin, transcribe
from edge.speech.transcript import Segment, Transcript

router = APIRouter()

_STREAMED = ("json", "text")
_FORMATS = (*_STREAMED, "verbose_json", "srt", "vtt")
_MOST_FIELDS = 256


def _response(
    transcript: Transcript, origins: list[SegmentOrigin], response_format: str, seconds: float, task: str
) -> Response:
    if response_format == "text":
        return PlainTextResponse(transcript.text + "\n")
    if response_format == "srt":
        return PlainTextResponse(transcript.srt())
    if response_format == "vtt":
        return PlainTextResponse(_vtt(transcript))
    body: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": seconds}}
    if response_format == "verbose_json":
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
    """The transcript as WebVTT: SubRip's cues, with a point before the milliseconds and with tags escaped."""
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
    async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        served = Catalog.of(request).choose(_last(form, "model", ""), "transcription", request.url.path)
        file = form.get("file")
        if not isinstance(file, UploadFile):
            message = "file must be an upload in multipart/form-data: the server opens no URL or path"
            raise APIError(message, param="file")
        data = await file.read()
    _check_supported(form, spellings.TRANSLATION if task == "translate" else spellings.TRANSCRIPTION)
    response_format, streamed = _format(form)
    language = _language(form)

    def work(job: Job) -> Response | None:
        audio = MediaLoader(served, job).decode_audio(data, "file")
        sent = 0  # characters of the transcript

        def watch(text: str) -> None:
            """Stop if the client has left, and otherwise stream what is new in the transcript so far."""
            nonlocal sent
            job.raise_if_cancelled()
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

    return await served.run(request, work)


def _check_supported(form: FormData, rules: spellings.FieldRules) -> None:
    for name, rule in rules.items():
        for text in _texts(form, name):
            rule(name, _value(text))


def _value(text: str) -> Any:
    """Parse a field that holds a number or a boolean. A form carries those as text, like everything else."""
    try:
        return msgspec.convert(text, bool | float, strict=False)
    except msgspec.ValidationError:
        return text


def _format(form: FormData) -> tuple[str, bool]:
    """The response's format, and whether it is streamed."""
    name = fields.require_one_of("response_format", _last(form, "response_format", "json"), _FORMATS)
    stream = _last(form, "stream", "false").lower()
    streamed = fields.require_one_of("stream", stream, ("true", "false")) == "true"
    if streamed and name not in _STREAMED:
        raise APIError(f"a stream has only the text, so it cannot be {name}: leave out one of the two", param="stream")
    return name, streamed


def _language(form: FormData) -> str | None:
    given = {*_texts(form, "language"), *_texts(form, "languages")}
    if len(given) > 1:
        raise APIError("the request names several languages: give one, or none to detect it", param="languages")
    return next(iter(given), None)


def _last(form: FormData, name: str, default: str) -> str:
    values = _texts(form, name)
    return values[-1] if values else default


def _texts(form: FormData, name: str) -> list[str]:
    """A field's texts that are not empty. Clients write a list's name with brackets or without, so both are read."""
    values = [*form.getlist(name), *form.getlist(f"{name}[]")]
    return [value for value in values if isinstance(value, str) and value]
