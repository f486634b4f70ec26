import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cdkernels._console import progress, say, warn
from cdkernels._errors import InputError
from cdkernels._files import as_text_cell, user_path, write_csv
from cdkernels.cli._shared import output_file
from cdkernels.data import read_domain, read_images
from cdkernels.data.faces.detector import Detector, Face
from cdkernels.data.image_set import Domain, ImageSet, as_files
from cdkernels.data.readers.columns import BOX
from cdkernels.data.readers.listing import images_below, is_image
from cdkernels.data.readers.manifest import LANDMARKS
from cdkernels.data.summary import announce
from cdkernels.inference.outputs import refuse_overwriting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", type=user_path, help="a photograph, a folder of them or a data set"
    )
    parser.add_argument(
        "--out",
        type=output_file,
        required=True,
        help="NAME.csv; NAME.no-face.csv lists the images left out",
    )
    parser.add_argument(
        "--detector", type=user_path, help="a YuNet .onnx file, instead of the download"
    )
    parser.add_argument("--threshold", type=float, default=0.6, help="a face's least score (0.6)")


def _photographs(given: Path) -> Domain:
    if given.is_file() and is_image(given.name):
        return Domain(given, {"train": read_images(given)["images"]})
    try:
        domain = announce(read_domain(given))
    except InputError as error:  # faces can be found in any tree
        if not (given.is_dir() and (files := images_below(given))):
            raise
        say(f"going on without labels: {error}")
        return Domain(given, {"train": ImageSet(as_files(files))})
    if any(part.are_arrays for part in domain.splits.values() if len(part)):
        raise InputError(f"{given}: a manifest names image files, and this holds its own pixels")
    return domain


def _path_cell(file: str, folder: Path) -> str:
    """Relative to the manifest. A spreadsheet does not take ./=x for a formula."""
    path = os.path.relpath(Path(file).parent.resolve() / Path(file).name, folder.resolve())
    return path if as_text_cell(path) == path == path.lstrip() else f"./{path}"


def _cell(numbers: np.ndarray | None, names: Sequence[str] | None, row: int) -> object:
    if numbers is None:
        return ""
    return as_text_cell(names[numbers[row]]) if names and numbers[row] != -1 else numbers[row]


def _labels(domain: Domain, part: ImageSet, row: int) -> list[object]:
    if domain.doubt:
        return ["", ""]
    return [_cell(part.ids, domain.id_names, row), _cell(part.cameras, domain.camera_names, row)]


def _pixels(face: Face, searched: np.ndarray | None) -> list[str]:
    """In the whole photograph, for a face that was found within the box `searched`."""
    corner = 0 if searched is None else searched[:2].round().clip(0)
    points = np.concatenate([face.box.reshape(2, 2), face.landmarks]) + corner
    return [f"{value:.1f}" for value in points.flat]


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.threshold < 1:
        raise InputError(
            f"`threshold`: expected a value between 0 and 1, got {arguments.threshold}"
        )
    out, left_out = arguments.out, arguments.out.with_suffix(".no-face.csv")
    refuse_overwriting([out, left_out], [arguments.images, arguments.detector])
    domain = _photographs(arguments.images)
    detector = Detector(arguments.detector, arguments.threshold)

    rows, faceless, crowded = [], [], 0
    with progress("faces", sum(map(len, domain.splits.values())), unit="image") as bar:
        for split, part in domain.splits.items():
            for row in range(len(part)):
                path = _path_cell(part.name(row), out.parent)
                faces = detector.faces(part.subject(row))
                if faces:
                    pixels = _pixels(faces[0], part.box(row))
                    rows.append([path, *_labels(domain, part, row), split, *pixels])
                else:
                    faceless.append([path])
                crowded += len(faces) > 1
                bar.update()

    write_csv(left_out, ["path"], faceless)
    if faceless:
        shown = ", ".join(path for (path,) in faceless[:5]) + ", ..." * (len(faceless) > 5)
        warn(f"no face in {len(faceless)} images ({shown}); {left_out} lists them")
    if not rows:
        raise InputError(f"{arguments.images}: no face was found, so {out} was not written")
    if crowded:
        say(f"{crowded} images have several faces, of which the largest was taken")
    write_csv(out, ["path", "id", "camera", "split", *BOX, *LANDMARKS], rows)
    print(f"{out}: the model-labelled boxes and landmarks of {len(rows)} faces")
