import argparse
import json

from cdkernels.cli._shared import add_json_flag
from cdkernels.data import read_domain, summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a data set, as PATH, LAYOUT:PATH or a pattern")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    domain = read_domain(arguments.data)
    domain.check_labels()
    print(json.dumps(summary.counts(domain)) if arguments.json else summary.table(domain))
    summary.remark_on(domain)
