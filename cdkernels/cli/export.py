import argparse
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import atomic_file
from cdkernels.cli._shared import add_model_arguments, keep_inputs
from cdkernels.trainers.export import FORMATS, export
from cdkernels.trainers.trained import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        help="NAME.onnx, NAME.pt2 for torch.export.load, or NAME.pt for a plain state dict",
    )


def run(arguments: argparse.Namespace) -> None:
    if (suffix := arguments.out.suffix.lower()) not in FORMATS:
        raise InputError(
            f"--out {arguments.out}: expected a name that ends in one of {', '.join(FORMATS)}"
        )
    keep_inputs(arguments.out, arguments.run)
    model = open_model(arguments.run, "cpu", arguments.domain)
    contents, error = export(model, suffix)
    with atomic_file(arguments.out) as file:
        file.write(contents)
    print(f"{arguments.out}: differs from the checkpoint's output by at most {error:.1e}")
    print(f"Input: {model.settings.input_note()}")
