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

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    families = list(dict.fromkeys(map(_family, results)))
    rows = [families.index(_family(result)) for result in results]
    for ratios, shift, color, label in (
        ([r.ratio_to_stock for r in results], -0.15, "0.55", "over stock JAX"),
        ([r.ratio for r in results], 0.15, "C0", "over the best peer"),
    ):
        axes.plot(ratios, [row + shift for row in rows], "o", alpha=0.6, color=color, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up on each workload (left of the line is a loss)")
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", color="0.92")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "numr_jax"}):
        figure.savefig(path, metadata={"Date": None})
