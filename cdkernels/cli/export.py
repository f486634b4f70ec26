import argparse

from cdkernels.cli._shared import add_model_arguments, output_file
from cdkernels.inference.export import check_format, export
from cdkernels.inference.model import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--out",
        type=output_file,
        required=True,
        help="NAME.onnx, NAME.pt2 for torch.export.load, or NAME.pt for a plain state dict",
    )


def run(arguments: argparse.Namespace) -> None:
    check_format(arguments.out)
    model = open_model(
        arguments.run, "cpu", arguments.domain, height=arguments.height, width=arguments.width
    )
    error = export(model, arguments.out)
    print(f"{arguments.out}: differs from the checkpoint's output by at most {error:.1e}")
    print(f"Input: {model.loading.preparation}")
