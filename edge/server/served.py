"""The state that all routes share: the server's models by name, their pool and the queue for them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from edge.bundle.metadata import Task, modalities
from edge.bundle.voice import Voice
from edge.chat.conversation import Conversation
from edge.decoding.options import Options
from edge.engine import Engine
from edge.errors import EdgeError
from edge.model import LoadedModel
from edge.server.errors import APIError, model_unavailable
from edge.server.pool import EnginePool, PooledEngine
from edge.server.queue import RequestQueue, Work
from edge.session import Session


@dataclass(frozen=True)
class Offer:
    """A name that a request may choose, with all that is known of it while its model is not loaded.

    An adapter has a `lora`, and shares its base model's `pooled`.
    """

    name: str
    pooled: PooledEngine
    options: Options  # the defaults for requests
    context: int
    modalities: Sequence[str]
    tasks: Sequence[Task]
    voices: Mapping[str, Voice]
    lora: str | None = None

    @classmethod
    def of(cls, pooled: PooledEngine, model: LoadedModel, options: Options, voices: Mapping[str, Voice]) -> "Offer":
        inputs = modalities(model.bundle, model.metadata)
        return cls(pooled.name, pooled, options, model.context, inputs, model.tasks, voices)


class Catalog:
    """The server's models, in the order in which they were given.

    `media_bytes` is the most that one request's pictures and clips may take once they are decoded.
    """

    def __init__(self, offers: Sequence[Offer], pool: EnginePool, queue: RequestQueue, media_bytes: int) -> None:
        self.pool = pool
        self.queue = queue
        self.media_bytes = media_bytes
        self.created = int(time.time())
        self.models = {offer.name: ServedModel(offer, self) for offer in offers}

    @staticmethod
    def of(request: Request) -> "Catalog":
        catalog: Catalog = request.app.state.catalog
        return catalog

    def find(self, name: str) -> "ServedModel":
        """The model of exactly this name."""
        if name in self.models:
            return self.models[name]
        message = f"there is no model {name!r:.80}: this server has {', '.join(self.models)}"
        raise APIError(message, 404, code="model_not_found", param="model")

    def choose(self, name: str | None, task: Task, path: str) -> "ServedModel":
        """The model for a request to `path`: the one that it names, or else the first that can do the task.

        A server's only model answers to any name.
        """
        models = list(self.models.values())
        able = [served for served in models if task in served.tasks]
        served = self.find(name) if name and len(models) > 1 else (able or models)[0]
        if served not in able:
            cure = "choose " + " or ".join(other.name for other in able) if able else "serve another model for it"
            problem = f"{path} needs a model for {task}, and {served.name} is one for {' and '.join(served.tasks)}"
            raise APIError(f"{problem}: {cure}", code="model_not_supported", param="model")
        return served


class ServedModel:
    """A model or an adapter as the routes see it.

    `engine`, `model`, `conversation` and `session` need it to be loaded, so they are for the work that `run` is given.
    """

    def __init__(self, offer: Offer, catalog: Catalog) -> None:
        self.name = offer.name
        self.parent = offer.pooled.name if offer.lora else None
        self.options = offer.options
        self.context = offer.context
        self.modalities = offer.modalities
        self.tasks = offer.tasks
        self.voices = offer.voices
        self.media_bytes = catalog.media_bytes
        self._lora = offer.lora
        self._pooled = offer.pooled
        self._catalog = catalog

    @staticmethod
    async def of(request: Request, task: Task) -> "ServedModel":
        """The model that a request in JSON chooses. The request is refused if that cannot do the task."""
        name = _model_field(await request.body())
        return Catalog.of(request).choose(name, task, request.url.path)

    async def run(self, request: Request, work: Work) -> Response:
        """Queue the work, and return its response. The model is loaded first, and stays so until the work ends."""
        return await self._catalog.queue.run(request, work, self._catalog.pool.use(self._pooled))

    @property
    def is_loaded(self) -> bool:
        return self._pooled.engine is not None

    @property
    def engine(self) -> Engine:
        """The base model's, which knows nothing of the adapter. Take chats from `conversation` instead."""
        engine = self._pooled.engine
        assert engine
        return engine

    @property
    def model(self) -> LoadedModel:
        """The engine's model, with the adapter's tokenizer and chat template if it has its own."""
        model = self.engine._open()
        try:
            adapter = model.adapters.get(self._lora, 1.0)
        except EdgeError as error:  # its files have changed since the start. The load has logged why, with their path.
            raise model_unavailable(self.name) from error
        return model.view(None, adapter.text if adapter else None)

    @property
    def latest(self) -> Conversation | Session | None:
        return self._pooled.latest

    @latest.setter
    def latest(self, session: Conversation | Session) -> None:
        self._pooled.latest = session

    def conversation(self, **settings: Any) -> Conversation:
        """`Engine.conversation`, with the adapter."""
        return self.engine.conversation(lora=self._lora, **settings)

    def session(self, **settings: Any) -> Session:
        """`Engine.session`, with the adapter."""
        return self.engine.session(lora=self._lora, **settings)


class _ModelField(msgspec.Struct):
    model: str | None = None


def _model_field(data: bytes) -> str | None:
    """The `model` of a request in JSON. All other fields are skipped, which takes no memory."""
    try:
        return msgspec.json.decode(data, type=_ModelField).model
    except msgspec.ValidationError as error:
        if "$.model" in str(error):
            raise APIError("model must be a string: give a name that /v1/models lists", param="model") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    return None  # the route's parser says what is wrong with the request
