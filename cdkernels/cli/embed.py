import argparse
from pathlib import Path

import numpy as np

from cdkernels._files import atomic_file, write_csv
from cdkernels.cli._images import apply_model
from cdkernels.cli._shared import add_image_arguments, keep_inputs
from cdkernels.trainers.trained import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_image_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, help="NAME.npy; NAME.names.csv lists its rows"
    )


def run(arguments: argparse.Namespace) -> None:
    listing = arguments.out.with_suffix(".names.csv")
    for out in (arguments.out, listing):
        keep_inputs(out, arguments.run, arguments.images)
    names, features = apply_model(
        open_model(arguments.run, arguments.device, arguments.domain), arguments, 0
    )
    with atomic_file(arguments.out) as file:
        np.save(file, features.numpy())
    write_csv(listing, ["row", "path"], list(enumerate(names)))
    print(f"{arguments.out}: {len(names)} x {features.shape[1]} features; {listing} names the rows")
