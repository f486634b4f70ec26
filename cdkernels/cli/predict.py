import argparse
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import as_text_cell, write_csv
from cdkernels.cli._images import apply_model
from cdkernels.cli._shared import add_image_arguments, keep_inputs
from cdkernels.trainers.trained import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_image_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, help="a CSV file of path, class and probability"
    )


def run(arguments: argparse.Namespace) -> None:
    keep_inputs(arguments.out, arguments.run, arguments.images)
    model = open_model(arguments.run, arguments.device, arguments.domain)
    if model.classes is None:
        raise InputError(
            f"{arguments.run} is a re-identification model and has no classes; use embed"
        )
    names, logits = apply_model(model, arguments, 1)
    classes = [as_text_cell(model.classes[best]) for best in logits.argmax(1).tolist()]
    probabilities = [f"{p:.4f}" for p in logits.softmax(1).amax(1).tolist()]
    write_csv(
        arguments.out,
        ["path", "class", "probability"],
        zip(names, classes, probabilities, strict=True),
    )
    print(f"{arguments.out}: the classes of {len(names)} faces")
