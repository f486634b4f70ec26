"""Writes a deployed network in forms that run without cdkernels."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import cdkernels
from cdkernels._errors import InputError
from cdkernels.trainers.features import Deployed

TOLERANCE = 1e-4
Inputs = tuple[Tensor, ...]
Exported = tuple[bytes, Callable[..., Any]]  # a file's contents, and the model read back from them


class _PlainNorm(nn.BatchNorm2d):
    """A fused layer as torch's batch norm, which runtimes fold into the convolution before it."""

    def __init__(self, fused: Any) -> None:
        super().__init__(fused.num_features, fused.eps, affine=fused.affine)
        self.load_state_dict(fused.state_dict())
        self.relu = fused.relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )
        x = x if residual is None else x + residual
        return x.relu() if self.relu else x


class _FixedGraph(cdkernels.GraphStack):
    """The stack with its adjacency projected once, so that a call changes nothing."""

    def __init__(self, stack: cdkernels.GraphStack) -> None:
        super().__init__(intra=stack.intra, inter=stack.inter)
        self.load_state_dict(stack.state_dict())
        super().forward(torch.zeros(1, 12, 64))

    def forward(self, x: Tensor) -> Tensor:
        if self.intra:
            hidden = self.IntraGCN_1(x.reshape(-1, 6, 64), self.IntraAdjMatrix).relu()
            x = self.IntraGCN_2(hidden, self.IntraAdjMatrix).reshape(-1, 12, 64)
        return self.InterGCN(x, self.InterAdjMatrix) if self.inter else x


def _plain_copy(network: nn.Module) -> nn.Module:
    plain = copy.deepcopy(network)
    for name, module in list(plain.named_modules(remove_duplicate=False)):
        if isinstance(module, cdkernels.FusedBatchNorm1d | cdkernels.FusedBatchNorm2d):
            plain.set_submodule(name, _PlainNorm(module))
        elif isinstance(module, cdkernels.GraphStack):
            plain.set_submodule(name, _FixedGraph(module))
    return plain.eval().requires_grad_(False)


def _example(model: Deployed, rows: int) -> Inputs:
    settings: Any = model.settings
    generator = torch.Generator().manual_seed(rows)
    images = torch.rand(rows, 3, settings.height, settings.width, generator=generator)
    if model.classes is None:
        return (images,)
    return images, torch.randint(settings.map_side, (rows, 5, 2), generator=generator)


def _program(model: Deployed) -> torch.export.ExportedProgram:
    inputs = _example(model, 2)
    any_batch = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
    with cdkernels.backend("reference"):
        return torch.export.export(_plain_copy(model.network), inputs, dynamic_shapes=any_batch)


def _notes(model: Deployed) -> dict[str, str]:
    classes = {"classes": json.dumps(model.classes)} if model.classes else {}
    return {"input": model.settings.input_note(), **classes}


def _onnx(model: Deployed) -> Exported:
    import onnx
    import onnxruntime

    count = 1 if model.classes is None else 2
    names, outputs = ["images", "landmarks"][:count], ["features", "logits"][:count]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted: Any = torch.onnx.export(
        _program(model), input_names=names, output_names=outputs, verbose=False
    )
    proto = converted.model_proto
    onnx.helper.set_model_props(proto, _notes(model))
    contents = proto.SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return contents, lambda *inputs: session.run(
        None, dict(zip(names, map(np.asarray, inputs), strict=True))
    )


def _pt2(model: Deployed) -> Exported:
    file = io.BytesIO()
    torch.export.save(_program(model), file, extra_files=_notes(model))
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _weights(model: Deployed) -> Exported:
    """A ResNet's keys become torchvision's. What only training used is left out."""
    plain, file = _plain_copy(model.network), io.BytesIO()
    state = getattr(plain, "network", plain).state_dict()
    stem = "conv." if "conv.conv1.weight" in state else ""
    unused = "idm", "classifier.", "fc8.", "dropout."
    torch.save(
        {k.removeprefix(stem): v for k, v in state.items() if not k.startswith(unused)}, file
    )
    return file.getvalue(), cdkernels.backend("reference")(plain)


FORMATS = {".onnx": _onnx, ".pt2": _pt2, ".pt": _weights, ".pth": _weights}


@torch.no_grad()
def export(model: Deployed, suffix: str) -> tuple[bytes, float]:
    """The file's contents, and their largest error on random input, relative to the largest output."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own, from inside its exporter
        contents, exported = FORMATS[suffix](model)
    inputs = _example(model, 3)
    results = [
        out if isinstance(out, tuple | list) else [out]
        for out in (exported(*inputs), model.network(*inputs))
    ]
    error = max(
        float((torch.as_tensor(got) - want).abs().max() / want.abs().max().clamp(min=1))
        for got, want in zip(*results, strict=True)
    )
    if not error <= TOLERANCE:
        raise InputError(
            f"the exported model differs from the checkpoint's by {error:.2g}, so it was not written"
        )
    return contents, error
