"""`edge.check`: the runtime's way into the converter's comparison of a bundle with its checkpoint."""

import os
from collections.abc import Collection

from converters import check as comparison
from converters.check import Agreement, Scores, WorstPosition
from converters.check import Report as CheckReport
from edge.arguments import one_of
from edge.resolve import resolve_model
from edge.storage.files import user_path

__all__ = ["Agreement", "CheckReport", "Scores", "WorstPosition", "check"]

File = str | os.PathLike[str]


def check(
    bundle: File,
    against: File,
    *,
    text: File | None = None,
    image: File | None = None,
    audio: File | None = None,
    lora: File | None = None,
    reference: str = "auto",
    max_kl: float | None = None,
    ignore_settings: Collection[str] = (),
    threads: int | None = None,
) -> CheckReport:
    """Compare a bundle with the checkpoint `against`, and run it in LiteRT-LM if that is installed.

    The arguments are the flags of `edge check`. A bundle that fails raises no error: see the report's `passed`.
    """
    one_of(("auto", "transformers", "graph"))("reference", reference)
    return comparison.check(
        resolve_model(bundle),
        _name("against", against),
        text=_optional_name("text", text),
        image=_optional_name("image", image),
        audio=_optional_name("audio", audio),
        lora=_optional_name("lora", lora),
        reference=reference,
        max_kl=max_kl,
        ignore_settings=ignore_settings,
        threads=threads,
    )


def _name(argument: str, file: File) -> str:
    user_path(argument, file)  # it refuses what is no path
    return os.fspath(file)


def _optional_name(argument: str, file: File | None) -> str | None:
    return None if file is None else _name(argument, file)
