"""Divergence against latency, from the rows of accuracy.py --json: plot.py ROWS.json PLOT.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

if __name__ == "__main__":
    rows = json.loads(Path(sys.argv[1]).read_text())
    models = list(dict.fromkeys(row["model"] for row in rows))
    divergence = next(key for key in rows[0] if key.startswith("KL"))
    figure, grid = plt.subplots(
        2, len(models), figsize=(10, 6.2), sharey=True, squeeze=False, layout="constrained"
    )
    labels = {"long ms": "ms for 128 tokens", "short ms": "ms for a cached step (BERT: 16 tokens)"}
    for axes_row, (column, label) in zip(grid, labels.items(), strict=True):
        for axes, model in zip(axes_row, models, strict=True):
            own = [row for row in rows if row["model"] == model]
            axes.axvline(own[0][column], color="grey", linestyle=":", label="float")
            for prefix, color in (("onnxforge int", "#2474d2"), ("ORT", "#d9822b")):
                for row, marker in zip(
                    [r for r in own if r["contender"].startswith(prefix)], "os^Dv", strict=False
                ):
                    axes.plot(
                        row[column], row[divergence], marker, color=color, label=row["contender"]
                    )
            axes.set(title=model, xlabel=label, yscale="log", xlim=(0, None))
            axes.grid(alpha=0.25)
        axes_row[0].set_ylabel("KL from the float model")
    figure.legend(
        *grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(sys.argv[2], dpi=100)
