import argparse

from cdkernels.cli._shared import add_model_arguments, output_file
from cdkernels.inference.export import check_format, export, is_state_dict
from cdkernels.inference.model import open_model
from cdkernels.nn.pooling import GeneralizedMeanPooling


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
    if not is_state_dict(arguments.out):
        print(f"{arguments.out}: differs from the checkpoint's output by at most {error:.1e}")
    elif any(isinstance(layer, GeneralizedMeanPooling) for layer in model.network.modules()):
        print(
            f"{arguments.out}: a state dict. It pools by a generalised mean, with the power gap.p"
        )
    else:
        print(f"{arguments.out}: a state dict")
    print(f"Input: {model.loading.preparation}")
