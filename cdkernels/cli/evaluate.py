import argparse
from pathlib import Path

from cdkernels.cli._shared import add_json_flag, print_scores
from cdkernels.data import read_domain
from cdkernels.trainers.trained import TrainedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder or a checkpoint")
    parser.add_argument("--data", required=True, help="the data set; only its test part is read")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rerank", action="store_true", help="re-rank by k-reciprocal neighbours")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    model = TrainedModel(arguments.run, arguments.device)
    print_scores(model.evaluate(read_domain(arguments.data), arguments.rerank), arguments.json)
