"""Converts a damaged source, for the targets whose input is one."""

from unittest import mock

import converters
import edge
from converters.packing import Package


def convert(source, folder, *, in_full):
    """Unless `in_full`, stop before the graphs are built. A bundle that is written must run."""
    options = {"quantize": "none", "context": 64}
    if in_full:
        bundle = converters.convert(source, folder / "out.litertlm", **options)
        try:
            with edge.Engine(bundle, threads=1) as engine:
                engine.session().generate([5, 6, 7], max_tokens=2)
        except (edge.BundleError, edge.UsageError) as error:
            raise AssertionError(f"it converts, but {error}") from error
    else:
        with mock.patch.object(Package, "write"):
            converters.convert(source, folder / "out.litertlm", **options)
