"""The state that all routes share: the server's one model, and the queue for it."""

import time
from collections.abc import Sequence
from pathlib import Path

from starlette.requests import Request

from edge.bundle.metadata import modalities
from edge.chat.conversation import Conversation
from edge.engine import Engine
from edge.errors import UsageError
from edge.server.errors import APIError
from edge.server.queue import RequestQueue
from edge.session import Session
from edge.speech.synthesizer import Synthesizer


class ServedModel:
    """A model as the routes see it: its engine, name, default options, voices and request queue.

    `media_bytes` is the most that one request's pictures and clips may take once they are decoded.
    """

    def __init__(self, engine: Engine, name: str, queue: RequestQueue, voices: Sequence[str], media_bytes: int) -> None:
        self.engine = engine
        self.name = name
        self.queue = queue
        self.media_bytes = media_bytes
        self.model = engine._open()
        self.options = engine._defaults.options
        self.created = int(time.time())
        self.modalities = modalities(self.model.bundle, self.model.metadata)
        self.tasks = list(self.model.tasks)
        self.voices = {Path(file).stem: Synthesizer(self.model, self.options, {}).voice(file) for file in voices}
        if len(self.voices) < len(voices):
            raise UsageError("two voices' files have the same name, by which requests choose: rename one")
        # The prefix cache borrows from what is alive, so the latest chat can go on even if it is over the budget.
        self.latest: Conversation | Session | None = None

    @staticmethod
    def of(request: Request, task: str | None = None) -> "ServedModel":
        """The model that serves this request. With `task`, the request is refused if the model cannot do it."""
        served: ServedModel = request.app.state.served
        if task and task not in served.tasks:
            message = (
                f"{request.url.path} needs a model for {task}, and {served.name} is one for "
                f"{' and '.join(served.tasks)}: serve another model for it"
            )
            raise APIError(message, code="model_not_supported", param="model")
        return served
