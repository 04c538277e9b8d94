"""The names that trainers give to the columns of an example."""

from collections.abc import Collection

CHATS = ("messages", "conversations")
# A prompt's column, with its answer's. The first pair that a row has is taken.
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "answer"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
TEXT = "text"  # running text, which only calibration can use


def chat_column(names: Collection[str]) -> str | None:
    return next((name for name in CHATS if name in names), None)


def pair_of_columns(names: Collection[str]) -> tuple[str, str] | None:
    return next((pair for pair in PAIRS if pair[0] in names and pair[1] in names), None)


def are_known(names: Collection[str]) -> bool:
    """Whether a row with these columns can be read."""
    return bool(chat_column(names) or pair_of_columns(names) or TEXT in names)
