"""What the runtime and the converter share of the Hugging Face Hub: its addresses, and patience when it is busy."""

import re
import shlex
import time
from collections.abc import Callable
from typing import Any, TypeVar

from edge.errors import CheckpointError
from edge.storage import gguf_names

T = TypeVar("T")

PAUSES_S = (1.0, 4.0)  # before each further attempt

_BUSY = (429, 500, 502, 503, 504)
_LONGEST_PAUSE_S = 60
_ADDRESS = re.compile(
    r"(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)(?P<repository>[\w.-]+/[\w.-]+?)(\.git)?(?P<tag>:[\w.+-]+)?"
    r"(/(?P<view>tree|blob|resolve)/(?P<revision>[^/?#]+)(?P<path>/[^?#]*)?)?/?([?#].*)?"
)
# A token as its header has it, the password in a mirror's address, and the signature in a download's.
_SECRET = re.compile(r"(?<=Bearer )[^'\"]+|(?<=://)[^/\s]+(?=@)|(?<=\w\?)[^\s']+")


def reason_for(error: BaseException) -> str:
    """The first line of an error from the Hub's client, without the credentials that it may quote."""
    return _SECRET.sub("***", str(error).strip().partition("\n")[0])


def refuse_address(source: object) -> None:
    """Raise CheckpointError, with what to give instead, if `source` is the address of a model's page or file."""
    match = _ADDRESS.fullmatch(source) if isinstance(source, str) else None
    if match is None:
        return
    repository = match["repository"]
    path = (match["path"] or "").strip("/")
    flags = [] if match["revision"] in (None, "main") else ["--revision", match["revision"]]
    if match["tag"]:  # as Ollama names a GGUF model
        raise CheckpointError(f"{source} is an address: give {repository}{match['tag']}")
    if gguf_names.has_suffix(path):
        raise CheckpointError(f"{source} is an address: give {shlex.join([f'{repository}:{path}', *flags])}")
    if path.endswith(".litertlm"):
        flags.insert(0, path)
    elif path and match["view"] == "tree":
        flags += ["--include", f"{path}/*", "--local-dir", "."]
    if not flags:
        raise CheckpointError(f"{source} is an address: give the Hub id, {repository}")
    command = shlex.join(["hf", "download", repository, *flags])
    result = f"./{path}" if "--local-dir" in flags else "the path that it prints"
    raise CheckpointError(f"{source} is an address: run `{command}` and give {result}")


def with_retries(request: Callable[[], T]) -> T:
    """Call the Hub's client, and call it again after a pause if the Hub said that it is busy.

    The client repeats only some of its requests. After others it fails, or quietly gives an earlier commit from its
    cache. So this watches the Hub's answers, and not the outcome.
    """
    from huggingface_hub import get_session  # slow to import

    waits: list[int] = []  # the seconds that each busy answer asked for

    def note(response: Any) -> None:
        if response.status_code in _BUSY:
            asked = response.headers.get("Retry-After", "")
            waits.append(int(asked) if asked.isdecimal() else 0)

    for pause in PAUSES_S:
        waits.clear()
        hooks = get_session().event_hooks["response"]
        hooks.append(note)
        try:
            result = request()
            if not waits:
                return result
        except Exception:
            if not waits:
                raise
        finally:
            hooks.remove(note)
        time.sleep(min(max(pause, *waits), _LONGEST_PAUSE_S))
    return request()
