import argparse
import sys
from pathlib import Path

import numpy as np

import cdkernels
from cdkernels._files import open_matrix, write_csv
from cdkernels.cli._shared import keep_inputs
from cdkernels.retrieval._inputs import as_matrix, check_counts
from cdkernels.retrieval.jaccard import check_radius, cluster_graph
from cdkernels.retrieval.neighbours import ENGINES
from cdkernels.trainers.devices import resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("features", type=Path, help="an N x D .npy file")
    parser.add_argument("--out", type=Path, required=True, help="a CSV file; -1 marks an outlier")
    parser.add_argument(
        "--eps",
        type=float,
        nargs="+",
        action="extend",
        help="one or more radii, a column each (0.6)",
    )
    parser.add_argument("--k1", type=int, default=30)
    parser.add_argument("--k2", type=int, default=6)
    parser.add_argument("--min-samples", type=int, default=4)
    parser.add_argument("--engine", choices=ENGINES, default="native")
    parser.add_argument("--device", default="auto")


def run(arguments: argparse.Namespace) -> None:
    radii = list(dict.fromkeys(arguments.eps or [0.6]))
    for eps in radii:
        check_radius("--eps", eps)
    check_counts(min_samples=arguments.min_samples)
    keep_inputs(arguments.out, arguments.features)
    array = open_matrix(arguments.features)
    graph = cdkernels.jaccard_graph(
        as_matrix("features", array).to(resolve_device(arguments.device)),
        arguments.k1,
        arguments.k2,
        max(radii),
        engine=arguments.engine,
        progress=sys.stderr.isatty(),
    )
    columns = [cluster_graph(graph, eps, arguments.min_samples) for eps in radii]
    header = ["label"] if len(radii) == 1 else [f"label_eps{eps}" for eps in radii]
    write_csv(arguments.out, ["row", *header], zip(range(len(array)), *columns, strict=True))
    for eps, labels in zip(radii, columns, strict=True):
        sizes = np.bincount(labels[labels >= 0])
        print(
            f"eps {eps}: {len(sizes)} clusters, {(labels < 0).sum()} outliers, "
            f"largest cluster {sizes.max(initial=0)}"
        )
