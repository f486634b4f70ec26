import argparse

from cdkernels.cli._shared import add_image_arguments, opened_model, output_file
from cdkernels.inference import embeddings
from cdkernels.inference.outputs import refuse_overwriting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_image_arguments(parser)
    parser.add_argument(
        "--out", type=output_file, required=True, help="NAME.npy; NAME.names.csv lists its rows"
    )


def run(arguments: argparse.Namespace) -> None:
    files = embeddings.files_of(arguments.out)
    refuse_overwriting(files, [arguments.run, arguments.images])
    model = opened_model(arguments)
    embedded = embeddings.apply_to(model, arguments.images, "features", arguments.split)
    embeddings.write(arguments.out, embedded, model, arguments.images, arguments.split)
    rows, width = embedded.values.shape
    print(f"{arguments.out}: {rows} x {width} features; {files[1]} names the rows")
