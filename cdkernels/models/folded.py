"""A throwaway copy of a network for inference, with each batch norm folded into its convolution.

One trial run shows which norms take a convolution's output that nothing else reads. Such a
convolution then only hands its input on, and the norm does the work of both, with its ReLU and residual.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cdkernels import _internals
from cdkernels.nn.dsbn import _NormLayer
from cdkernels.ops import conv as convolution

# Larger tensors are shared with the original. Smaller ones may change in a call, as an adjacency does.
SHARED_ELEMENTS = 1024
# A fused block asks these of a convolution's output before it calls the norm.
_SHAPE_QUERIES = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device")]


class FoldedConvolution:
    """relu(norm(conv(x)) + residual), channels-last, in one kernel where there is one."""

    def __init__(self, conv: nn.Conv2d, norm: Any, dtype: torch.dtype) -> None:
        scale = (norm.running_var.double() + norm.eps).rsqrt() * (
            1 if norm.weight is None else norm.weight
        )
        shift = ((0 if conv.bias is None else conv.bias) - norm.running_mean.double()) * scale
        self.bias = (shift if norm.bias is None else shift + norm.bias).to(dtype)
        weight = conv.weight * scale.float()[:, None, None, None]
        self.weight = weight.to(dtype, memory_format=torch.channels_last)
        self.geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        self._has_winograd_geometry = convolution.supports_layer(conv)
        self._on_cpu = None
        if weight.is_cpu and _internals.has_onednn_for(dtype):
            self._on_cpu = _internals.OneDnnConvolution(self.weight, self.bias, self.geometry)

    def defer(self, x: Tensor, *_: Any) -> Tensor:
        """Stands for the convolution's output. It has the shape and dtype, and no values."""
        sides = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sizes = [
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in sides
        ]
        stand_in: Any = self.bias.new_empty(()).expand(len(x), len(self.bias), *sizes)
        stand_in.source = x
        return stand_in

    def finish(self, stand_in: Any, residual: Tensor | None, relu: bool) -> Tensor:
        return self(stand_in.source, residual, relu)

    def __call__(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        dtype, groups = self.weight.dtype, self.geometry[3]
        x = x.to(dtype, memory_format=torch.channels_last)
        if residual is not None:
            residual = residual.to(dtype, memory_format=torch.channels_last)
        if self._has_winograd_geometry and convolution.supports_input(x, self.weight, self.bias):
            return convolution.winograd_convolve(
                "cpu", x, self.weight, False, self.bias, residual, relu
            )
        if self._on_cpu is not None:
            return self._on_cpu(x, residual, relu)
        if (
            relu
            and groups == 1
            and dtype != torch.bfloat16
            and torch.backends.cudnn.is_acceptable(x)
        ):
            if residual is None:
                return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
            return torch.cudnn_convolution_add_relu(
                x, self.weight, residual, 1, self.bias, *self.geometry
            )
        y = torch.conv2d(x, self.weight, self.bias, *self.geometry)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y


class _Readers(TorchFunctionMode):
    """Who reads each convolution's output: a norm, or None for anything else."""

    def __init__(self) -> None:
        super().__init__()
        self.of: dict[Any, set[Any]] = defaultdict(set)
        self.sources: dict[Any, set[Any]] = defaultdict(set)
        self._outputs: dict[int, tuple[nn.Module, Tensor, Tensor, Tensor]] = {}
        self._is_paused = False

    def note_other_use(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self.note_other_use(item)
        elif id(value) in self._outputs:
            self.of[self._outputs[id(value)][0]].add(None)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (self._is_paused or function in _SHAPE_QUERIES):
            self.note_other_use([args, list((kwargs or {}).values())])
        return function(*args, **kwargs or {})

    def convolve(self, conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        out = torch.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        self._outputs[id(out)] = conv, out, x, x.clone()
        return out

    def normalize(self, norm: _NormLayer, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        self.note_other_use(residual)
        self._is_paused = True
        conv, _, conv_input, input_before = self._outputs.get(id(x), (None, x, x, x))
        self.sources[norm].add(conv)
        if conv is not None:  # the convolution will run here, so its input must be as it was
            self.of[conv].add(norm if torch.equal(conv_input, input_before) else None)
        out = type(norm)._normalize(norm, x, residual, relu)
        self._is_paused = False
        return out


def _is_plain(conv: nn.Module) -> bool:
    if type(conv) is not nn.Conv2d or not _internals.is_called_plainly(conv):
        return False
    return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


@torch.no_grad()
def folded_copy(
    network: nn.Module, trial: Callable[[nn.Module], Any], dtype: torch.dtype
) -> nn.Module:
    """`trial` runs a network as it will be run, on a row or two. `dtype` is that of the convolutions."""
    shared = {id(p): p for p in network.parameters() if p.numel() > SHARED_ELEMENTS}
    network, readers = copy.deepcopy(network, shared).eval(), _Readers()
    convs: list[Any] = list(filter(_is_plain, network.modules()))
    norms: list[Any] = [
        m
        for m in network.modules()
        if isinstance(m, _NormLayer) and _internals.is_called_plainly(m)
    ]
    for conv in convs:
        _internals.override_convolution(conv, partial(readers.convolve, conv))
    for norm in norms:
        norm._normalize = partial(readers.normalize, norm)
    with readers:
        readers.note_other_use(trial(network))

    for conv in convs:
        _internals.override_convolution(conv, None)
    for norm in norms:
        del norm._normalize
        conv, (branch,) = next(iter(readers.sources[norm]), None), norm._branches()
        is_pair = readers.sources[norm] == {conv} and readers.of[conv] == {norm}
        if conv is not None and is_pair and branch.running_mean is not None:
            folded = FoldedConvolution(conv, branch, dtype)
            _internals.override_convolution(conv, folded.defer)
            norm._normalize = folded.finish
    return network
