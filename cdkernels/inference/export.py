"""Writes a loaded model in forms that run without cdkernels."""

import copy
import io
import json
import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._backends import backend
from cdkernels._errors import InputError
from cdkernels._files import atomic_file
from cdkernels.data.loading.face_preparation import FacePreparation
from cdkernels.inference.model import LoadedModel
from cdkernels.inference.networks import EXPORTED, inference_weights
from cdkernels.inference.outputs import refuse_overwriting

TOLERANCE = 1e-4
# What a run takes from its first weights. The other settings hold the user's paths.
_FOR_LATER_RUNS = ("arch", "height", "width", "last_stride", "normalization", "mean", "std")
Exported = tuple[bytes, Callable[..., Any]]  # a file's contents, and the model read back from them


def _random_inputs(model: LoadedModel, rows: int) -> tuple[Tensor, ...]:
    preparation = model.loading.preparation
    images = torch.rand(rows, 3, preparation.height, preparation.width)
    if isinstance(preparation, FacePreparation):
        return images, torch.randint(preparation.map_side, (rows, 5, 2))
    return (images,)


def _program(model: LoadedModel) -> torch.export.ExportedProgram:
    """On the reference back end a layer is plain torch ops, which runtimes fold into convolutions."""
    inputs = _random_inputs(model, 2)
    any_batch = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
    with backend("reference"):
        return torch.export.export(model.network, inputs, dynamic_shapes=any_batch)


def _notes(model: LoadedModel) -> dict[str, str]:
    """How to prepare the input, in words and as JSON values. `mean` and `std` are for levels in 0..1."""
    preparation = model.loading.preparation
    framing, levels = preparation.framing(augment=False), preparation.levels
    values = {
        "height": preparation.height,
        "width": preparation.width,
        "resized_height": framing.height,  # before a central crop
        "resized_width": framing.width,
        "resampling": framing.resample,
        "normalization": levels.kind,
        "mean": levels.per_channel["mean"],
        "std": levels.per_channel["std"],
    } | ({"classes": model.classes} if model.classes else {})
    return {"input": str(preparation)} | {name: json.dumps(value) for name, value in values.items()}


def _onnx(model: LoadedModel) -> Exported:
    import onnx
    import onnxruntime

    names = ("images", "landmarks") if model.takes_landmarks else ("images",)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        converted: Any = torch.onnx.export(
            _program(model), input_names=names, output_names=model.outputs, verbose=False
        )
    finally:
        logger.setLevel(level)
    proto = converted.model_proto
    onnx.helper.set_model_props(proto, _notes(model))
    contents = proto.SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Any:
        return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))

    return contents, run


def _pt2(model: LoadedModel) -> Exported:
    file = io.BytesIO()
    torch.export.save(_program(model), file, extra_files=_notes(model))
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _weights(model: LoadedModel) -> Exported:
    file = io.BytesIO()
    weights = OrderedDict(inference_weights(model.network))
    vars(weights)[EXPORTED] = {n: v for n, v in model.settings.items() if n in _FOR_LATER_RUNS}
    torch.save(weights, file)
    return file.getvalue(), backend("reference")(model.network)


FORMATS = {".onnx": _onnx, ".pt2": _pt2, ".pt": _weights, ".pth": _weights}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: expected a name that ends in one of {', '.join(FORMATS)}")


def is_state_dict(path: Path) -> bool:
    return FORMATS[path.suffix.lower()] is _weights


def _largest_error(got: Any, want: Any) -> float:
    got, want = (out if isinstance(out, tuple | list) else [out] for out in (got, want))
    pairs = zip(map(torch.as_tensor, got), want, strict=True)
    return float(
        torch.stack([(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs]).max()
    )


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def export(model: LoadedModel, path: Path) -> float:
    """Returns the file's largest error on random input, relative to the largest output."""
    check_format(path)
    refuse_overwriting([path], [model.path])
    network = copy.deepcopy(model.network).to("cpu").eval().requires_grad_(False)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)
        warnings.simplefilter("ignore", FutureWarning)  # torch's own, from inside its exporter
        contents, exported = FORMATS[path.suffix.lower()](replace(model, network=network))
        inputs = _random_inputs(model, 3)
    error = _largest_error(exported(*inputs), network(*inputs))
    if not error <= TOLERANCE:
        raise InputError(
            f"the exported model differs from the checkpoint's by {error:.2g}, so it was not written"
        )
    with atomic_file(path) as file:
        file.write(contents)
    return error
