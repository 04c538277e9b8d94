"""Compares bundles that came from the same model by different ways."""

import hashlib
import json

from edge.bundle.container import Bundle, Kind


def but_for_its_source(path):
    """A digest of each section, with the record of where the bundle came from left out."""
    bundle = Bundle(path)
    own = bundle.require(Kind.DATA, "edge-lm")
    settings = json.loads(bytes(bundle.stored(own))) | {"source": None}
    others = [section for section in bundle.sections if section != own]
    return settings, [(section.items, hashlib.sha256(bundle.stored(section)).hexdigest()) for section in others]
