"""Prints what pyproject.toml makes pip install on another machine, by default a 32-bit ARM board.

As a program: requirements.py [MACHINE [EXTRA]...]
"""

import sys
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def requirements(machine="armv7l", *extras):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    optional = [entry for extra in extras for entry in project["optional-dependencies"][extra]]
    listed = map(Requirement, project["dependencies"] + optional)
    chosen = [entry for entry in listed if not entry.marker or entry.marker.evaluate({"platform_machine": machine})]
    return [f"{entry.name}{entry.specifier}" for entry in chosen]


if __name__ == "__main__":
    sys.stdout.write("\n".join(requirements(*sys.argv[1:])))
