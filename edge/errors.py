"""Every error that edge-lm raises on purpose. Each message names the cause and, where there is one, the cure."""


class EdgeError(Exception):
    """The base class of edge-lm's errors."""


class UsageError(EdgeError, ValueError):
    """An argument, an option or a call that cannot work."""


class CheckpointError(EdgeError):
    """A checkpoint that cannot be found, read or converted faithfully."""


class BundleError(EdgeError):
    """A file that is not a whole bundle, or a bundle that this version cannot run."""


class TemplateError(EdgeError):
    """A chat template that is missing, is broken or refuses the messages."""


class MediaError(EdgeError):
    """A picture or a clip that cannot be read."""


class SavedChatError(EdgeError):
    """A file that is not a whole saved chat, or one that belongs to another model."""


class StorageError(EdgeError):
    """A file that cannot be written."""


class BackendError(EdgeError):
    """LiteRT could not load or run a graph."""


class ContextError(EdgeError):
    """More tokens than the context holds. Nothing was changed."""

    needed: int
    limit: int

    def __init__(self, message: str, needed: int, limit: int) -> None:
        super().__init__(message, needed, limit)
        self.needed = needed
        self.limit = limit

    def __str__(self) -> str:
        return str(self.args[0])
