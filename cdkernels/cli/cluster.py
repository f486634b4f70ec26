import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels._files import as_text_cell, open_matrix, picture_path, user_path, write_csv
from cdkernels.cli._folders import check_is_new_folder, check_is_outside, link_into_folders
from cdkernels.cli._shared import number_or_auto, output_file
from cdkernels.inference.devices import resolve_device
from cdkernels.inference.outputs import refuse_overwriting
from cdkernels.retrieval._inputs import as_matrix, check_counts
from cdkernels.retrieval.automatic import centred, cluster_counts, suited_neighbours, widest_radius
from cdkernels.retrieval.index import Neighbourhoods, neighbourhoods
from cdkernels.retrieval.jaccard import check_radius
from cdkernels.retrieval.knn.neighbours import ENGINES
from cdkernels.retrieval.knn.rows import as_unit_rows
from cdkernels.retrieval.variants import VARIANTS, for_clustering

if TYPE_CHECKING:
    from cdkernels.data.named import NamedImages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("features", type=user_path, help="an N x D .npy file")
    parser.add_argument(
        "--out", type=output_file, required=True, help="a CSV file; -1 marks an outlier"
    )
    parser.add_argument(
        "--eps",
        type=number_or_auto,
        nargs="+",
        action="extend",
        help="one or more radii, a column each; auto chooses one from the features (auto)",
    )
    parser.add_argument("--k1", type=int, help="(30; fewer for a small set with --eps auto)")
    parser.add_argument("--k2", type=int, default=6)
    parser.add_argument("--min-samples", type=int, default=4)
    parser.add_argument(
        "--jaccard",
        choices=VARIANTS,
        help="(camera where --data gives cameras; else spcl with --eps auto, and idm with a number)",
    )
    parser.add_argument(
        "--centre",
        action=argparse.BooleanOptionalAction,
        help="subtract each camera's mean feature first (with --eps auto)",
    )
    parser.add_argument(
        "--guess-cameras",
        type=int,
        help="groups of similar backgrounds that stand in for cameras (as in training, with --eps auto)",
    )
    parser.add_argument("--engine", choices=ENGINES, default="native")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data", help="the images that were embedded, for their names and cameras")
    parser.add_argument("--split", help="the part of --data; by default the one that embed noted")
    parser.add_argument(
        "--plot", type=picture_path, help="draw the first radius's clusters; needs --data"
    )
    parser.add_argument(
        "--folders",
        type=user_path,
        help="link the images into a new folder, with one in it for each cluster; implies --data",
    )


def _embedded_images(arguments: argparse.Namespace, count: int) -> "NamedImages | None":
    if arguments.data is None and not arguments.folders:
        if (
            arguments.plot
            or arguments.split
            or arguments.jaccard == "camera"
            or arguments.guess_cameras
        ):
            raise InputError(
                "--plot, --split, --guess-cameras and --jaccard camera need --data, the embedded images"
            )
        return None
    from cdkernels.inference.embeddings import images_behind
    from cdkernels.plots.figures import picture_format

    if arguments.plot:
        picture_format(arguments.plot)
    return images_behind(arguments.features, count, arguments.data, arguments.split)


def _cameras(
    arguments: argparse.Namespace, images: "NamedImages | None", is_auto: bool
) -> tuple[np.ndarray | None, str]:
    """The cameras to cluster by, and where they come from."""
    if images is None:
        return None, "no cameras"
    from cdkernels.data.cameras import cameras_to_guess, guessed_cameras, has_cameras

    whole, guessed = images.joined(), arguments.guess_cameras
    if guessed is None and is_auto and not arguments.jaccard:
        guessed = cameras_to_guess(whole)
    if guessed:
        check_counts(guess_cameras=guessed)
        return guessed_cameras(whole, guessed), f"{guessed} cameras guessed from the backgrounds"
    if arguments.jaccard == "camera" and whole.cameras is None:
        raise InputError(
            f"--jaccard camera needs each image's camera, and {images.origin} gives none"
        )
    if has_cameras(whole.cameras) or arguments.jaccard == "camera":
        return whole.cameras, "the data's cameras"
    return None, "no cameras"


def _neighbourhoods(
    arguments: argparse.Namespace, features: Tensor, images: "NamedImages | None", is_auto: bool
) -> Neighbourhoods:
    """With a radius of auto the defaults are the trainers', and otherwise those of `pseudo_labels`."""
    cameras, their_origin = _cameras(arguments, images, is_auto)
    rows = as_unit_rows(features.to(resolve_device(arguments.device)))
    variant, k1 = ("spcl", suited_neighbours(len(rows))) if is_auto else ("idm", 30)
    variant = arguments.jaccard or (variant if cameras is None else "camera")
    k1 = k1 if arguments.k1 is None else arguments.k1
    is_centred = is_auto if arguments.centre is None else arguments.centre
    sizes = "(which ignores --k1 and --k2)" if variant == "camera" else f"--k1 {k1}"
    say(f"--jaccard {variant} {sizes} --{'' if is_centred else 'no-'}centre, with {their_origin}")
    definition = for_clustering(variant, len(rows), k1, arguments.k2, cameras)
    rows = centred(rows, cameras) if is_centred else rows
    return neighbourhoods(rows, definition, arguments.engine, progress=sys.stderr.isatty())


def _write_labels(
    path: Path, labels: dict[float | str, np.ndarray], images: "NamedImages | None"
) -> None:
    columns = {"label" if len(labels) == 1 else f"label_eps{eps}": v for eps, v in labels.items()}
    names: dict[str, Any] = {}
    if images is not None:
        names = {"path": list(map(as_text_cell, images.names))}
        names |= {"bbox": boxes} if (boxes := images.box_cells()) else {}
    rows = zip(*columns.values(), *names.values(), strict=True)
    write_csv(path, ["row", *columns, *names], ((row, *cells) for row, cells in enumerate(rows)))


def run(arguments: argparse.Namespace) -> None:
    radii = list(dict.fromkeys(arguments.eps or ["auto"]))
    fixed, is_auto = [eps for eps in radii if eps != "auto"], "auto" in radii
    for eps in fixed:
        check_radius("--eps", eps)
    check_counts(min_samples=arguments.min_samples)
    refuse_overwriting([arguments.out, arguments.plot], [arguments.features, arguments.data])
    if arguments.folders:
        check_is_new_folder(arguments.folders)
    features = as_matrix("features", open_matrix(arguments.features))
    images = _embedded_images(arguments, len(features))
    if arguments.folders and images is not None:
        check_is_outside(arguments.folders, images)
    found = _neighbourhoods(arguments, features, images, is_auto)
    labels_at = dict(zip(fixed, found.clusters(fixed, arguments.min_samples), strict=True))
    chosen = None
    if is_auto:
        chosen, labels_at["auto"] = widest_radius(found, arguments.min_samples)
    results = {eps: labels_at[eps] for eps in radii}

    if arguments.folders and images is not None:
        link_into_folders(arguments.folders, results[radii[0]], images)
    _write_labels(arguments.out, results, images)
    for eps, labels in results.items():
        count, outliers, largest = cluster_counts(labels).values()
        radius = chosen if eps == "auto" else eps
        print(f"eps {radius}: {count} clusters, {outliers} outliers, largest cluster {largest}")
    if arguments.plot and images is not None:
        from cdkernels.plots.clusters import plot_clusters
        from cdkernels.plots.figures import try_drawing

        try_drawing(arguments.plot, plot_clusters, results[radii[0]], images)
