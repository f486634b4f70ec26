"""The `cdkernels` command. Results go to standard output, progress to standard error."""

import argparse
import contextvars
import functools
import importlib
import io
import re
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from cdkernels import __version__, _console
from cdkernels._errors import InputError, suggestion
from cdkernels.cli._shared import as_flags

COMMANDS = {
    "demo": "adapt a model between two digit sets, with no download",
    "check": "test every back end against the reference on this machine",
    "inspect": "show how a data set is read",
    "landmarks": "find the faces in photographs, and write a manifest",
    "train": "train a model",
    "evaluate": "score a trained model on a data set",
    "embed": "write the features of images",
    "search": "find each image's most similar ones in a gallery",
    "predict": "write the class of each face",
    "cluster": "turn a file of features into pseudo-labels",
    "export": "write a model that runs without cdkernels",
}
_TRAINING = "PIL matplotlib mlxtend onnx onnxruntime onnxscript tensorboard timm torchvision"
EXTRAS = dict.fromkeys(_TRAINING.split(), "train") | {"faiss": "faiss", "cv2": "landmarks"}


def _parsed(name: str, command: ModuleType, words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"cdkernels {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        wrong = re.sub(r"^-+|=.*", "", unknown[0]).replace("-", "_")
        hint = as_flags(suggestion(wrong, vars(arguments), "`{}`"))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return arguments


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _console.warn(" ".join(str(message).split()))


def _run(name: str, words: Sequence[str]) -> int | None:
    # A command's module is imported only when it runs, so each needs only its own dependencies.
    command = importlib.import_module(f"cdkernels.cli.{name}")
    arguments = _parsed(name, command, words)
    _console.spelling.set(functools.partial(as_flags, settings=vars(arguments)))
    with _console.heartbeat(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        # Pillow suspects an attack from 89 million pixels on, which a phone's photograph may have.
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")
        return command.run(arguments)


def _status(name: str, words: Sequence[str]) -> int:
    """Faults in the user's files, flags or installation are one line. A bug keeps its traceback."""
    try:
        return _run(name, words) or 0
    except ImportError as error:
        if (extra := EXTRAS.get((error.name or "").split(".")[0])) is None:
            raise
        message = f'{error}; install the {extra} extra: pip install ".[{extra}]"'
    except (InputError, OSError) as error:
        message = _console.spelling.get()(" ".join(str(error).split()))
    except KeyboardInterrupt:
        print("cdkernels: interrupted", file=sys.stderr)
        return 130
    print(f"cdkernels: error: {message}", file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("cdkernels", description="Cross-domain recognition, fused.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    return contextvars.copy_context().run(_status, name, argv[1:])
