"""Holds the CUDA kernels, built for the host into the library named by argv[1], to the reference."""

import sys

import torch

from cdkernels import _backends
from cdkernels.ops._samples import check_sample
from cdkernels.ops.dropout import samples as dropout
from cdkernels.ops.graph import samples as graph

torch.ops.load_library(sys.argv[1])
torch.set_num_threads(1)  # OpenMP's own barriers are invisible to the thread sanitizer
torch.use_deterministic_algorithms(True)  # fills fresh tensors with NaN
_backends.why_unavailable = lambda name: None
_backends._check_forced = lambda name, device, dtype: name

for first, *others in (dropout.SAMPLES, graph.SAMPLES):
    cases = [(first, dtype, "contiguous") for dtype in _backends.FUSED_DTYPES]
    for sample in (sample for sample in others if not sample.model_sized):
        is_map = sample.build()["x"].dim() == 4
        cases += [
            (sample, torch.float32, layout)
            for layout in ["contiguous", "channels_last"][: 1 + is_map]
        ]
    for sample, dtype, layout in cases:
        assert check_sample(sample, "cuda", "cpu", dtype, layout) == [], (
            sample.name,
            dtype,
            layout,
        )

out, ids = torch.empty(3, 5), torch.tensor([2**40, 1, -1])
torch.ops.cdkernels_cuda.guided_dropout(
    torch.ones(3, 5), torch.ones(2, 5), ids, 0, None, 0, 1.0, True, out
)
assert out.isnan().sum(1).tolist() == [5, 0, 5]
print("all match")
