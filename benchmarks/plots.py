"""Draws the plots in docs/images/ from the files that phone.py and fidelity.py write with --json."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from harness import ROOT

IMAGES = ROOT / "docs/images"


def speed(results: dict[str, dict[str, dict[str, float]]]) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    lengths = [int(length) for length in results]
    for panel, column in zip(panels, ("Prefill, tokens/s", "Decode, tokens/s"), strict=True):
        for name in next(iter(results.values())):
            rates = [rows[name][column] for rows in results.values()]
            panel.plot(lengths, rates, "o-", label=name, linewidth=2.5 if name == "Our bundle" else 1.2)
        panel.set(xlabel="Tokens in use", ylabel=column, xticks=lengths, ylim=(0, None))
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(IMAGES / "speed.svg", metadata={"Date": None})


def fidelity(rows: dict[str, dict[str, float]]) -> None:
    figure, panel = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for name, row in rows.items():
        point = row["megabytes"], row["mean_kl"]
        is_ours = name.startswith("edge-lm")
        colour = "C0" if is_ours else "C1"
        height = 2 if is_ours else -11
        panel.plot(*point, "o", color=colour)
        panel.annotate(name, point, (6, height), textcoords="offset points")
    panel.set(xlabel="File, MB", ylabel="Mean KL from float (lower is better)", yscale="log")
    panel.margins(y=0.1)
    panel.set_xlim(right=1.22 * panel.get_xlim()[1])
    panel.grid(alpha=0.3)
    figure.savefig(IMAGES / "fidelity.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phone", type=Path)
    parser.add_argument("--fidelity", type=Path)
    arguments = parser.parse_args()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "edge-lm"})
    if arguments.phone:
        speed(json.loads(arguments.phone.read_text()))
    if arguments.fidelity:
        fidelity(json.loads(arguments.fidelity.read_text())["rows"])


if __name__ == "__main__":
    main()
