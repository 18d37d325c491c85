"""Draws docs/images/ratios.png from the first table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\S+ \S+) \| (\w+) \| [\d,.]+ \| [\d,.]+ \| ([\d.]+) \|", re.MULTILINE)

if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text())
    workloads = list(dict.fromkeys(workload for _, workload, _ in rows))
    figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
    bars = axes.barh(
        [f"{model}, {workload}" for model, workload, _ in rows],
        [float(ratio) for *_, ratio in rows],
        color=[f"C{workloads.index(workload)}" for _, workload, _ in rows],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Tokens a second, as a multiple of ik_llama.cpp's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "ratios.png", dpi=110)
