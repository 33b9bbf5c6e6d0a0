"""Draw the ratios of a run of compare.py: python chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results, chart = sys.argv[1:]
ratios = {name: rows["ratio"] for name, rows in json.loads(Path(results).read_text()).items()}
columns = next(iter(ratios.values()))
plt.rcParams["svg.fonttype"] = "none"
figure, panels = plt.subplots(1, len(columns), figsize=(11, 3), sharey=True, layout="constrained")
for panel, column in zip(panels, columns):
    bars = panel.barh(list(ratios), [row[column] for row in ratios.values()])
    panel.bar_label(bars, fmt="%.1f", padding=2)
    panel.axvline(1, color="black", linewidth=1)
    largest = max(row[column] for row in ratios.values())
    panel.set(title=column, xscale="log", xlim=(0.5, 2.5 * largest))
    panel.set_xticks([1], ["1"])
    panel.minorticks_off()
panels[0].invert_yaxis()
figure.supxlabel("best of JAX, TensorFlow and torch / Rabbet: right of the line, Rabbet is ahead")
figure.savefig(chart, metadata={"Date": None, "Creator": None})
