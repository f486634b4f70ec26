"""The `cdkernels` command. Results go to standard output, progress to standard error."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from cdkernels import __version__

COMMANDS = {
    "demo": "adapt a model between two digit sets, with no download",
    "check": "test every back end against the reference on this machine",
    "train": "train a model",
    "evaluate": "score a trained model on a data set",
    "embed": "write the features of images",
    "predict": "write the class of each face",
    "cluster": "turn a file of features into pseudo-labels",
    "export": "write a model that runs without cdkernels",
}
_TRAINING = "PIL matplotlib mlxtend onnx onnxruntime onnxscript tensorboard timm torchvision"
EXTRAS = dict.fromkeys(_TRAINING.split(), "train") | {"faiss": "faiss"}


def _run(name: str, arguments: Sequence[str]) -> int | None:
    # A command's module is imported only when it runs, so each needs only its own dependencies.
    command = importlib.import_module(f"cdkernels.cli.{name}")
    parser = argparse.ArgumentParser(f"cdkernels {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    return command.run(parser.parse_args(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("cdkernels", description="Cross-domain recognition, fused.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    try:
        return _run(name, argv[1:]) or 0
    except ImportError as error:
        if (extra := EXTRAS.get((error.name or "").split(".")[0])) is None:
            raise
        message = f'{error}; install the {extra} extra: pip install ".[{extra}]"'
    except (ValueError, OSError) as error:
        message = " ".join(str(error).split())
    except KeyboardInterrupt:
        print("cdkernels: interrupted", file=sys.stderr)
        return 130
    print(f"cdkernels: error: {message}", file=sys.stderr)
    return 1
