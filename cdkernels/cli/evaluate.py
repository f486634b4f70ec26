import argparse
from pathlib import Path

from cdkernels.cli._shared import add_json_flag, add_model_arguments, print_scores
from cdkernels.data import read_domain
from cdkernels.trainers.methods import METHODS
from cdkernels.trainers.trained import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--data", required=True, help="the data set; only its test part is used")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rerank", action="store_true", help="re-rank by k-reciprocal neighbours")
    parser.add_argument(
        "--plot", type=Path, help="draw the nearest images, or the confusions, to this file"
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    model = open_model(arguments.run, arguments.device, arguments.domain)
    evaluate = METHODS[model.settings.method].code.evaluate
    print_scores(
        evaluate(model, read_domain(arguments.data), arguments.rerank, arguments.plot),
        arguments.json,
    )
