import argparse
from pathlib import Path

from cdkernels.cli._shared import add_model_arguments, keep_inputs
from cdkernels.trainers.deployed import open_model
from cdkernels.trainers.export import check_format, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        help="NAME.onnx, NAME.pt2 for torch.export.load, or NAME.pt for a plain state dict",
    )


def run(arguments: argparse.Namespace) -> None:
    check_format(arguments.out)
    keep_inputs(arguments.out, arguments.run)
    model = open_model(arguments.run, "cpu", arguments.domain)
    error = export(model, arguments.out)
    print(f"{arguments.out}: differs from the checkpoint's output by at most {error:.1e}")
    print(f"Input: {model.settings.preparation()}")
