"""Where a bundle came from. It holds nothing of the machine that made it: no path, no token and no date."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SourceRecord:
    """A checkpoint or an adapter. A local folder has no `id` and no `revision`."""

    id: str | None = None  # on the Hub
    revision: str | None = None  # the commit
    license: str | None = None  # as its model card names it
    sha256: str | None = None  # of an adapter's weights, which tells one local adapter from another


@dataclass(frozen=True)
class Provenance:
    """The checkpoint's origin, with all else that decides the bundle's bytes.

    A bundle that records none has every field empty. The fields are stored under their names.
    """

    id: str | None = None
    revision: str | None = None
    license: str | None = None
    adapter: SourceRecord | None = None  # the one that is merged
    drafter: SourceRecord | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # those of `convert`
    edge_lm_version: str | None = None
