import argparse
import json

from cdkernels.cli._shared import add_json_flag
from cdkernels.data import read_domain, summary
from cdkernels.data.faces.numberings import warn_of_unknown_order


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a data set, as PATH or LAYOUT:PATH")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    domain = read_domain(arguments.data)
    print(json.dumps(summary.counts(domain)) if arguments.json else summary.table(domain))
    summary.remark_on(domain)
    warn_of_unknown_order(domain, least_classes=7)
