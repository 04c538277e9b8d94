"""The results of transcription: a `Transcript` and its segments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """A phrase or a sentence, on one line. Times are in seconds from the start of the clip."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """The text of a clip, whole and in timed segments.

    `language` is the code of the spoken language, or None if it was to be detected and nobody spoke.
    """

    text: str
    language: str | None
    segments: tuple[Segment, ...]

    def srt(self) -> str:
        """The contents of a SubRip subtitle file, with a cue for each segment."""
        return "".join(
            f"{number}\n{_srt_time(segment.start)} --> {_srt_time(segment.end)}\n{segment.text}\n\n"
            for number, segment in enumerate(self.segments, 1)
        )


def _srt_time(seconds: float) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    whole_minutes, second = divmod(whole_seconds, 60)
    hour, minute = divmod(whole_minutes, 60)
    return f"{hour:02}:{minute:02}:{second:02},{milliseconds:03}"
