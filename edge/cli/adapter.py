"""`edge adapter` turns a PEFT adapter into the file that LiteRT-LM loads beside a bundle."""

import click

from edge.bundle.container import Bundle
from edge.bundle.litert_lm import adapter_notes
from edge.cli.common import size_text, verbose_flag
from edge.cli.output import echo
from edge.errors import UsageError
from edge.resolve import convert_adapter
from edge.storage.files import user_path


@click.command("adapter")
@click.argument("bundle")
@click.argument("adapter", required=False)
@click.option("-o", "--output", required=True, metavar="OUT.tflite", help="The file to write.")
@click.option("--base", is_flag=True, help="In place of ADAPTER: write the file that gives a chat the base model.")
@click.option("--lora-scale", type=float, default=1.0, help="The adapter's strength, which an app cannot change.")
@verbose_flag
def command(bundle: str, adapter: str | None, output: str, base: bool, lora_scale: float) -> None:
    """Convert a PEFT adapter for an app on LiteRT-LM.

    BUNDLE was converted with --lora-rank. ADAPTER is a folder or a Hub id.
    """
    if base == (adapter is not None):
        raise UsageError("give either an adapter after the bundle, or --base")
    if base and lora_scale != 1:
        raise UsageError("--lora-scale needs an adapter, so it cannot go with --base")
    path = convert_adapter(bundle, adapter, output, lora_scale=lora_scale)
    echo(f"Wrote {path} ({size_text(path.stat().st_size)})")
    for note in adapter_notes(Bundle(user_path("bundle", bundle))):
        echo(note)
