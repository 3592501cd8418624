"""Races numr_jax against stock JAX and the other installed peers, on JAX's default device."""

import argparse
import re
from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

import numpy as np

from benchmarks import convolution, searching, solvers, sorting
from benchmarks.measure import measure
from benchmarks.report import progress_line, summary_table, write_docs
from benchmarks.workload import ON_GPU, Workload

_FAMILIES = (sorting, searching, convolution, solvers)
_MOST_DRAWS = 100_000  # so that a filter which matches nothing ends
_WORST_SHOWN = 10


def _random_workloads(seed: int) -> Iterator[Workload]:
    rng = np.random.default_rng(seed)
    makers = [maker for family in _FAMILIES for maker in family.RANDOM]
    return (makers[i % len(makers)](rng) for i in range(_MOST_DRAWS))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="regular expression for 'family: name'"
    )
    parser.add_argument("--random", type=int, metavar="N", help="draw N workloads; list the worst")
    parser.add_argument("--seed", type=int, default=0, help="for --random")
    parser.add_argument("--seconds", type=float, default=0.3, help="to time each library for")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the results in docs/")
    options = parser.parse_args()
    if options.write_docs and (options.filter or options.random):
        parser.error("--write-docs needs the whole table: no filter, and no --random")

    table = chain(*(family.GPU_WORKLOADS if ON_GPU else family.WORKLOADS for family in _FAMILIES))
    workloads = _random_workloads(options.seed) if options.random else table
    chosen = (w for w in workloads if re.search(options.filter, f"{w.family}: {w.name}"))
    results = []
    for workload in islice(chosen, options.random):
        results.append(measure(workload, options.seconds))
        print(progress_line(results[-1]), flush=True)
    if not results:
        parser.error(f"no workload matches {options.filter!r}")

    if options.random:
        for peer, ratio in (("the best peer", "ratio"), ("stock JAX", "ratio_to_stock")):
            worst = sorted(results, key=attrgetter(ratio))[:_WORST_SHOWN]
            print(f"\nWorst against {peer}:", *map(progress_line, worst), sep="\n")
    print(f"\n{summary_table(results)}")
    if options.write_docs:
        write_docs(results, Path(__file__).parent.parent / "docs")


main()
