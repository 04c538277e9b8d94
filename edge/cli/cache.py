"""`edge cache` lists and removes what edge-lm keeps on disk."""

import click

from edge import disk_cache
from edge.cli import common
from edge.cli.output import echo
from edge.errors import UsageError
from edge.storage.files import sweep_drafts, user_path

_KINDS = {disk_cache.MODEL: "model", disk_cache.WEIGHTS: "packed weights", disk_cache.GRAPH: "extracted graph"}


@click.group("cache")
def command() -> None:
    """List or remove what the cache holds.

    That is converted models, packed weights and extracted graphs.
    """


@command.command("list")
@common.json_flag
def _list(as_json: bool) -> None:
    """Show what the cache holds."""
    found = [(entry, entry.path.stat().st_size) for entry in disk_cache.entries() if entry.path.exists()]
    if as_json:
        rows = [
            {"kind": _KINDS[entry.kind], "source": entry.source, "path": str(entry.path), "bytes": size}
            for entry, size in found
        ]
        common.print_json({"home": str(disk_cache.home()), "entries": rows})
        return
    common.print_table([[_KINDS[entry.kind], common.size_text(size), entry.source] for entry, size in found])
    total = sum(size for _, size in found)
    echo(f"{common.size_text(total)} in {disk_cache.home()}")


@command.command("remove")
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--all", "everything", is_flag=True, help="Empty the cache.")
def _remove(models: tuple[str, ...], everything: bool) -> None:
    """Remove what was made from each MODEL. Your own bundles and checkpoints stay."""
    if bool(models) == everything:
        raise UsageError("name the models to remove, or give --all")
    entries = list(disk_cache.entries(disk_cache.ALL_KINDS))
    chosen = entries
    if not everything:
        chosen = [entry for model in models for entry in _made_from(model, entries)]
    sweep_drafts(disk_cache.home())
    for entry in dict.fromkeys(chosen):
        entry.remove()
        if entry.kind in _KINDS:
            echo(f"Removed the {_KINDS[entry.kind]} made from {entry.source}")


def _made_from(model: str, entries: list[disk_cache.CacheEntry]) -> list[disk_cache.CacheEntry]:
    """The entries that were made from a model, and those that were made from them in turn."""
    sources = {model, str(user_path("MODEL", model).resolve())}
    sources |= {str(entry.path.resolve()) for entry in entries if entry.source in sources}
    if found := [entry for entry in entries if entry.source in sources]:
        return found
    raise UsageError(f"the cache holds nothing for {model}: `edge cache list` shows what it has")
