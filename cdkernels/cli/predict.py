import argparse
from collections.abc import Iterable

from cdkernels._files import as_text_cell, write_csv
from cdkernels.cli._shared import add_image_arguments, opened_model, output_file
from cdkernels.inference.embeddings import classify
from cdkernels.inference.outputs import refuse_overwriting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_image_arguments(parser)
    parser.add_argument(
        "--out", type=output_file, required=True, help="a CSV file of path, class and probability"
    )


def run(arguments: argparse.Namespace) -> None:
    refuse_overwriting([arguments.out], [arguments.run, arguments.images])
    model = opened_model(arguments)
    scored, classes, probabilities = classify(model, arguments.images, arguments.split)
    names = scored.names
    columns: dict[str, Iterable[str]] = {
        "path": map(as_text_cell, names),
        "class": map(as_text_cell, classes),
        "probability": map("{:.4f}".format, probabilities),
    }
    if scored.boxes and len(set(names)) < len(names):
        columns["bbox"] = scored.boxes
    write_csv(arguments.out, list(columns), zip(*columns.values(), strict=True))
    print(f"{arguments.out}: the classes of {len(names)} images")
