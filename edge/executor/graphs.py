"""The graphs of one bundle, each opened on the backend that the engine's config chooses for it."""

import threading
from dataclasses import replace

from edge.backends import Backend, Graph
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.gpu import preferred_activations
from edge.errors import UsageError
from edge.executor.config import EngineConfig
from edge.executor.support import require_support


class GraphSet:
    """Opens each graph once, and frees them together. A graph is named by its section, such as `names.DECODER`.

    `resizable` says that the bundle's graphs stay right at other sizes than the stored ones, as edge-lm's own do.
    """

    def __init__(self, bundle: Bundle, config: EngineConfig, *, resizable: bool) -> None:
        self.bundle = bundle
        self.config = config
        self._resizable = resizable
        self._graphs: dict[str, Graph] = {}
        self._closed = False
        self._lock = threading.Lock()

    def has(self, section: str) -> bool:
        return self.bundle.find(Kind.GRAPH, section) is not None

    def open(self, section: str) -> Graph:
        """The graph is not compiled until it first runs."""
        with self._lock:
            if self._closed:
                raise UsageError("the engine is closed")
            if section not in self._graphs:
                backend = self._backend_for(section)
                require_support(self.bundle, section, backend.kind)
                self._graphs[section] = Graph(self.bundle, section, backend)
            return self._graphs[section]

    def _backend_for(self, section: str) -> Backend:
        """On a GPU, a drafter must hold the decoder's cache in the decoder's precision."""
        backend = self.config.backend_for(section)
        if section != names.MTP_DRAFTER or backend.activations:
            return backend
        return replace(backend, activations=preferred_activations(self.bundle.require(Kind.GRAPH, names.DECODER)))

    def discard(self, section: str) -> None:
        """Close a graph whose section is about to be patched, so that the next `open` reads it again."""
        self._graphs.pop(section).close()

    def resizes(self, graph: Graph) -> bool:
        """Whether the graph takes any number of tokens, patches or frames on its backend."""
        return self._resizable and graph.resizes

    def reconfigure(self, config: EngineConfig) -> None:
        """Take a config with the same backends. A graph whose threads change is compiled again when it next runs."""
        with self._lock:
            self.config = config
            graphs = dict(self._graphs)
        for section, graph in graphs.items():
            graph.set_threads(config.backend_for(section).threads)

    def release(self) -> None:
        """Free the compiled graphs. Each is compiled again when it is next needed."""
        for graph in list(self._graphs.values()):
            graph.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for graph in self._graphs.values():
            graph.close()
