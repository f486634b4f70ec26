import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdkernels._errors import InputError
from cdkernels._files import as_text_cell, open_matrix, write_csv
from cdkernels.cli._outputs import refuse_overwriting
from cdkernels.inference.devices import resolve_device
from cdkernels.retrieval._inputs import as_matrix, check_counts
from cdkernels.retrieval.index import neighbourhoods
from cdkernels.retrieval.jaccard import check_radius
from cdkernels.retrieval.knn.neighbours import ENGINES
from cdkernels.retrieval.knn.rows import as_unit_rows
from cdkernels.retrieval.variants import VARIANTS, for_clustering

if TYPE_CHECKING:
    from cdkernels.data.named import NamedImages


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
    parser.add_argument(
        "--jaccard", choices=VARIANTS, default="idm", help="camera needs --data (idm)"
    )
    parser.add_argument("--engine", choices=ENGINES, default="native")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data", help="the images that were embedded, for their names and cameras")
    parser.add_argument("--split", help="the part of --data; by default the one that embed noted")
    parser.add_argument("--plot", type=Path, help="draw the first radius's clusters; needs --data")


def _embedded_images(arguments: argparse.Namespace, count: int) -> "NamedImages | None":
    if arguments.data is None:
        if arguments.plot or arguments.split or arguments.jaccard == "camera":
            raise InputError(
                "--plot, --split and --jaccard camera need --data, the embedded images"
            )
        return None
    from cdkernels.inference.embeddings import images_behind
    from cdkernels.plots.figures import picture_format

    if arguments.plot:
        picture_format(arguments.plot)
    images = images_behind(arguments.features, count, arguments.data, arguments.split)
    if arguments.jaccard == "camera" and images.cameras is None:
        raise InputError(
            f"--jaccard camera needs each image's camera, and {arguments.data} gives none"
        )
    return images


def _write_labels(
    path: Path, labels: dict[float, np.ndarray], images: "NamedImages | None"
) -> None:
    columns = {"label" if len(labels) == 1 else f"label_eps{eps}": v for eps, v in labels.items()}
    names = {} if images is None else {"path": list(map(as_text_cell, images.names))}
    rows = zip(*columns.values(), *names.values(), strict=True)
    write_csv(path, ["row", *columns, *names], ((row, *cells) for row, cells in enumerate(rows)))


def run(arguments: argparse.Namespace) -> None:
    radii = list(dict.fromkeys(arguments.eps or [0.6]))
    for eps in radii:
        check_radius("--eps", eps)
    check_counts(min_samples=arguments.min_samples)
    refuse_overwriting([arguments.out, arguments.plot], [arguments.features, arguments.data])
    features = as_matrix("features", open_matrix(arguments.features))
    images = _embedded_images(arguments, len(features))

    rows = as_unit_rows(features.to(resolve_device(arguments.device)))
    cameras = None if images is None else images.cameras
    definition = for_clustering(arguments.jaccard, len(rows), arguments.k1, arguments.k2, cameras)
    found = neighbourhoods(rows, definition, arguments.engine, progress=sys.stderr.isatty())
    results = dict(zip(radii, found.clusters(radii, arguments.min_samples), strict=True))

    _write_labels(arguments.out, results, images)
    for eps, labels in results.items():
        sizes = np.bincount(labels[labels >= 0])
        print(
            f"eps {eps}: {len(sizes)} clusters, {(labels < 0).sum()} outliers, "
            f"largest cluster {sizes.max(initial=0)}"
        )
    if arguments.plot and images is not None:
        from cdkernels.plots.clusters import plot_clusters
        from cdkernels.plots.figures import try_drawing

        try_drawing(arguments.plot, plot_clusters, results[radii[0]], images)
