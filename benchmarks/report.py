"""Turns measurements into the table and chart that the docs show."""

import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import jax

from benchmarks.measure import Measurement, memory_ceiling
from benchmarks.workload import ON_GPU
from numr_jax._library import INSTRUCTION_SET


def progress_line(result: Measurement) -> str:
    return (
        f"{result.workload.name:<62} {1e3 * result.ours:8.3f} ms {result.ratio:6.2f}x"
        f" {result.best_peer:<7} {result.ratio_to_stock:7.2f}x JAX"
    ) + (f" {result.share_of_ceiling:4.0%} of the ceiling" if ON_GPU else "")


def summary_table(results: Sequence[Measurement]) -> str:
    rows = []
    for family, group in groupby(sorted(results, key=_family), _family):
        to_best, to_stock = zip(*((r.ratio, r.ratio_to_stock) for r in group), strict=True)
        figures = [f(ratios) for ratios in (to_best, to_stock) for f in (geometric_mean, min)]
        rows.append([family, len(to_best), *map(_times_faster, figures)])
    headings = [f"{peer}: {f}" for peer in ("best peer", "stock JAX") for f in ("mean", "worst")]
    return _table(["family", "workloads", *headings], rows)


def write_docs(results: Sequence[Measurement], folder: Path) -> None:
    rows = [
        [
            result.workload.name,
            *(f"{1e3 * t:.3g}" if t < 1 else f"{1e3 * t:.0f}" for t in _times(result)),
            result.best_peer,
            _times_faster(result.ratio),
            *([f"{result.share_of_ceiling:.0%}"] if ON_GPU else []),
        ]
        for result in results
    ]
    headings = ["workload", "numr_jax, ms", "stock JAX, ms", "best peer, ms", "which", "ratio"]
    headings += ["share of the memory ceiling"] * ON_GPU
    stem = "benchmarks-gpu" if ON_GPU else "benchmarks"
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpy", "torch"))
    sections = [
        f"# Benchmark results on the {'GPU' if ON_GPU else 'CPU'}",
        "Written by `python -m benchmarks --write-docs`; see [the method](performance.md).",
        f"{_hardware()}; {versions}.",
        summary_table(results),
        f"![Speed relative to stock JAX and to the best peer]({stem}.svg)",
        _table(headings, rows),
    ]
    (folder / f"{stem}.md").write_text("\n\n".join(sections) + "\n")
    _write_chart(results, folder / f"{stem}.svg")


def _times_faster(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.1 else 1 if ratio < 20 else 0}f}x"


def _family(result: Measurement) -> str:
    return result.workload.family


def _times(result: Measurement) -> tuple[float, float, float]:
    return result.ours, result.peers["JAX"], result.peers[result.best_peer]


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _hardware() -> str:
    if ON_GPU:
        return (
            f"{jax.devices()[0].device_kind}, with a ceiling of {memory_ceiling() / 1e12:.2f} TB/s"
        )
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {next(names, platform.machine())}, {INSTRUCTION_SET} kernels"


def _write_chart(results: Sequence[Measurement], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    names = [result.workload.name for result in results]
    axes.plot([r.ratio_to_stock for r in results], names, "o", color="0.65", label="over stock JAX")
    axes.plot([r.ratio for r in results], names, "D", markersize=5, label="over the best peer")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up (left of the line is a loss)", ylim=(len(names), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=8)
    axes.grid(color="0.92")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "numr_jax"}):
        figure.savefig(path, metadata={"Date": None})
