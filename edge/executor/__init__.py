"""A session's KV cache and position, and the graph calls that advance them."""

from edge.executor.adapter import Adapter
from edge.executor.decoder import Decoder
from edge.executor.executor import Executor, Logits
from edge.executor.prefixes import PrefixCache
from edge.executor.setup import Setup
from edge.executor.state import Snapshot
from edge.executor.tokens import Slot, Span, Token, ids_of
from edge.executor.tree import Tree

__all__ = [
    "Adapter",
    "Decoder",
    "Executor",
    "Logits",
    "PrefixCache",
    "Setup",
    "Slot",
    "Snapshot",
    "Span",
    "Token",
    "Tree",
    "ids_of",
]
