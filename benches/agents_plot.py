"""Plots the CSV that `cargo bench --bench agents` prints. It needs matplotlib.

python3 benches/agents_plot.py agents.csv docs/design/agents.png
"""

import csv
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

CONTENDERS = {
    "Sluicegate": ("Sluicegate", "#0b6bcb", "o-"),
    "SessionsOff": ("Sluicegate, sessions: off", "#7fb2e5", "o--"),
    "Smg": ("SMG", "#d9730d", "s-"),
    "RoundRobin": ("nginx, round robin", "#777777", "^-"),
}
PANELS = {"turns_per_min": "Turns a minute", "ttft_p50_s": "Median TTFT, s", "ttft_p99_s": "p99 TTFT, s"}


def plot(table: Path, picture: Path) -> None:
    rows = sorted(csv.DictReader(table.read_text().splitlines()), key=lambda row: int(row["sessions"]))
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(12, 3.8), layout="constrained")
    for panel, (column, title) in zip(panels, PANELS.items(), strict=True):
        for contender, (label, color, style) in CONTENDERS.items():
            points = [(int(row["sessions"]), float(row[column])) for row in rows if row["contender"] == contender]
            panel.plot(*zip(*points, strict=True), style, color=color, label=label)
        panel.set(title=title, xlabel="Sessions", xticks=sorted({int(row["sessions"]) for row in rows}))
        panel.grid(alpha=0.3)
        if column.startswith("ttft"):
            panel.set_yscale("log")
            panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        else:
            panel.set_ylim(bottom=0)
    figure.suptitle("Claude Code sessions on four simulated engines")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(CONTENDERS))
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    plot(Path(sys.argv[1]), Path(sys.argv[2]))
