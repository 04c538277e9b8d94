"""The one model that a server has, and the queue for it."""

import time
from collections.abc import Sequence
from pathlib import Path

from starlette.requests import Request

from edge.bundle.summary import modalities
from edge.chat.conversation import Conversation
from edge.engine import Engine
from edge.errors import UsageError
from edge.server.errors import Failure
from edge.server.queue import RequestQueue
from edge.session import Session
from edge.speech.synthesizer import Synthesizer


class Served:
    """`media_bytes` is the most that one request's pictures and clips may take once they are decoded."""

    def __init__(self, engine: Engine, name: str, jobs: RequestQueue, voices: Sequence[str], media_bytes: int) -> None:
        self.engine, self.name, self.jobs, self.media_bytes = engine, name, jobs, media_bytes
        self.model, self.options = engine._open(), engine._options
        self.created = int(time.time())
        self.modalities = modalities(self.model.bundle, self.model.metadata)
        self.tasks = list(self.model.tasks)
        self.voices = {Path(file).stem: Synthesizer(self.model, self.options, {}).voice(file) for file in voices}
        if len(self.voices) < len(voices):
            raise UsageError("two voices' files have the same name, by which requests choose: rename one")
        # The prefix cache borrows from what is alive, so the latest chat can go on even if it is over the budget.
        self.latest: Conversation | Session | None = None

    @staticmethod
    def of(request: Request, task: str | None = None) -> "Served":
        """The request's server, if its model can do the task."""
        served: Served = request.app.state.served
        if task and task not in served.tasks:
            message = (
                f"{request.url.path} needs a model for {task}, and {served.name} is one for "
                f"{' and '.join(served.tasks)}: serve another model for it"
            )
            raise Failure(message, code="model_not_supported", param="model")
        return served
