import argparse

import cdkernels
from cdkernels._errors import InputError
from cdkernels._files import picture_path
from cdkernels.cli._shared import (
    add_inference_arguments,
    add_json_flag,
    opened_model,
    print_scores,
)
from cdkernels.plots.figures import picture_format
from cdkernels.retrieval.variants import VARIANTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser)
    parser.add_argument("--data", required=True, help="the data set; only its test part is used")
    parser.add_argument("--rerank", action="store_true", help="re-rank by k-reciprocal neighbours")
    parser.add_argument(
        "--jaccard",
        choices=VARIANTS,
        help="with --rerank: camera for CA-Jaccard; IDM and SpCL re-rank alike (idm)",
    )
    parser.add_argument(
        "--plot", type=picture_path, help="draw the nearest images, or the confusions, to this file"
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        picture_format(arguments.plot)
    if arguments.jaccard and not arguments.rerank:
        raise InputError("--jaccard chooses how to re-rank, so it needs --rerank")
    rerank = "camera" if arguments.jaccard == "camera" else arguments.rerank
    model = opened_model(arguments)
    scores = cdkernels.Model(model).evaluate(arguments.data, rerank, plot=arguments.plot)
    print_scores(scores, arguments.json)
