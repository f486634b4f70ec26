"""A new image size compiles no new Triton kernel. See Note [Triton conventions].

The tests run this file in a process without TRITON_INTERPRET: test_triton_sizes.py OP
"""

import functools
import json
import re
import subprocess
import sys

import pytest
import torch
from support import compiling_environment

import cdkernels

# Within a class, height, width and their product are all multiples of 16, or none of them is.
# Each class reaches from less than one block of a kernel to many.
SIZES = {
    "aligned": [(16, 16), (64, 32), (48, 80), (256, 128)],
    "ragged": [(2, 3), (7, 7), (14, 14), (75, 41)],
}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def _maps(size, layout):
    # With 24 channels, an image's count of values is a multiple of 16 at only some ragged sizes.
    x = torch.empty(4, 24 if layout == torch.contiguous_format else 32, *size, memory_format=layout)
    return x.requires_grad_()


def _idm(size, layout):
    x = _maps(size, layout)
    cdkernels.IDM(x.shape[1])(x)[0].sum().backward()


def _dropout(size, layout):
    x = _maps(size, layout)
    layer = cdkernels.DomainGuidedDropout(torch.ones(2, x.shape[1]), "stochastic")
    layer(x, 1).sum().backward()


def _crop(size, layout):
    locations = torch.zeros(4, 5, 2, dtype=torch.int64)
    cdkernels.crop_landmarks(_maps(size, layout), locations).sum().backward()


def _augment(size, layout):
    images, rows = torch.empty(2, *size, 3, dtype=torch.uint8), torch.arange(2)
    for seeds in (None, rows):
        cdkernels.functional.augment_images(
            images, rows, seeds, mean=(0.5,) * 3, std=(0.25,) * 3, memory_format=layout
        )


def _norm(size, layout):
    x = _maps(size, layout)
    cdkernels.DSBN2d(x.shape[1], relu=True)(x, x).sum().backward()


CALLS = {"norm": _norm, "idm": _idm, "dropout": _dropout, "crop": _crop, "augment": _augment}


def launches(op):
    """By class and layout, a list for each size of the kernels that it launches."""
    from support.gpu import recording_driver

    driver = recording_driver.install()

    def describe(metadata):
        wide = re.findall(r"\b(ld|st)\.global\.v4\.b32", driver.source(metadata, "ptx"))
        return {"kernel": metadata.name, "hash": metadata.hash, "wide": sorted(set(wide))}

    def record(size, layout):
        driver.launches.clear()
        with cdkernels.backend("triton"):
            CALLS[op](size, layout)
        return [describe(launch.metadata) for launch in driver.launches]

    return {
        kind: {name: [record(size, layout) for size in sizes] for name, layout in LAYOUTS.items()}
        for kind, sizes in SIZES.items()
    }


@functools.cache
def findings(op):
    command = [sys.executable, __file__, op]
    return json.loads(subprocess.check_output(command, env=compiling_environment()))


@pytest.mark.slow
@pytest.mark.parametrize("op", CALLS)
def test_a_new_size_of_the_same_divisibility_compiles_nothing(op):
    for kind, layouts in findings(op).items():
        for layout, (first, *later) in layouts.items():
            assert first
            for size, kernels in zip(SIZES[kind][1:], later, strict=True):
                hashes = [{kernel["hash"] for kernel in each} for each in (kernels, first)]
                assert hashes[0] == hashes[1], f"{size} {layout}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "kernel", "layouts", "accesses"),
    [
        ("norm", "_norm_forward_kernel", LAYOUTS, ["ld", "st"]),
        ("norm", "_norm_backward_kernel", LAYOUTS, ["ld", "st"]),
        ("idm", "_pool_kernel", LAYOUTS, ["ld", "st"]),
        ("idm", "_mix_kernel", LAYOUTS, ["ld", "st"]),
        ("idm", "_unmix_kernel", LAYOUTS, ["ld", "st"]),
        ("dropout", "_dropout_kernel", LAYOUTS, ["ld", "st"]),
        ("crop", "_crop_kernel", ["channels_last"], ["ld", "st"]),
        ("crop", "_uncrop_kernel", ["channels_last"], ["ld", "st"]),
        ("augment", "_augment_kernel", LAYOUTS, ["st"]),
    ],
)
def test_aligned_sizes_move_16_bytes_at_a_time(op, kernel, layouts, accesses):
    for layout in layouts:
        found = [k["wide"] for k in findings(op)["aligned"][layout][0] if k["kernel"] == kernel]
        assert found
        assert found == [accesses] * len(found), layout


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(launches(sys.argv[1])))
