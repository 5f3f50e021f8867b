"""python -m benchmarks.chart FIGURES.json PICTURE: each peer's time over relcomp's."""

import json
import math
import sys
from pathlib import Path

from matplotlib import pyplot as plt

COLOURS = {"pandas": "#805ad5", "Polars": "#2b6cb0", "DuckDB": "#d69e2e", "SciPy": "#2f855a"}


def draw_chart(results, output_path):
    comparisons = [result for result in results if "expert Polars" in result.get("seconds", ())]
    figure, ax = plt.subplots(figsize=(8, 1.2 + 0.35 * len(comparisons)), layout="constrained")
    for library, colour in COLOURS.items():
        name = f"expert {library}"
        ratios = [
            comparison["seconds"].get(name, math.nan) / comparison["seconds"]["relcomp"]
            for comparison in comparisons
        ]
        ax.plot(ratios, range(len(comparisons)), "o", color=colour, label=name)
    jobs = [
        "Compose" if comparison["title"].startswith("Compose") else "20 questions"
        for comparison in comparisons
    ]
    inputs = [comparison["title"].split(": ")[1].split(",")[0] for comparison in comparisons]
    ax.set_yticks(range(len(comparisons)), [f"{a}: {b}" for a, b in zip(jobs, inputs, strict=True)])
    ax.invert_yaxis()
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xscale("log")
    ax.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8], [f"{tick:g}×" for tick in ticks])
    ax.minorticks_off()
    ax.grid(color="#e2e8f0")
    ax.set_xlabel("the peer's time over relcomp's (to the right, relcomp is faster)")
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(output_path, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    draw_chart(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
