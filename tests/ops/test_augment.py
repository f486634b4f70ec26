import itertools
import math
import random

import pytest
import torch
from support import assert_identical, assert_near
from torchvision.transforms import v2

from cdkernels.functional import augment_images

LEVELS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def pictures(count, height, width, device="cpu"):
    return torch.randint(1, 256, (count, height, width, 3), dtype=torch.uint8).to(device)


def normalized(picture):
    return v2.functional.normalize(picture / 255, **LEVELS)


def test_without_seeds_it_is_torchvisions_normalisation(target):
    images, rows = pictures(4, 9, 21, target.device), torch.tensor([3, 0, 3])
    assert_near(
        augment_images(images, rows, **LEVELS), normalized(images[rows].permute(0, 3, 1, 2)), 1e-6
    )


def test_flips_and_crops_are_torchvisions_and_all_as_likely():
    image, count = pictures(1, 7, 5), 20_000
    choices = list(itertools.product((False, True), range(5), range(5)))

    def by_torchvision(flip, top, left):
        picture = v2.functional.horizontal_flip(x) if flip else x
        return normalized(v2.functional.crop(v2.functional.pad(picture, 2), top, left, 7, 5))

    x = image[0].permute(2, 0, 1)
    possible = torch.stack([by_torchvision(*choice) for choice in choices]).flatten(1)
    rows, seeds = torch.zeros(count, dtype=torch.int64), torch.arange(count)
    got = augment_images(image, rows, seeds, **LEVELS, pad=2, erase=0).flatten(1)
    errors, chosen = torch.cdist(got, possible, p=math.inf).min(1)
    assert errors.max() < 1e-6
    assert (chosen.bincount(minlength=50) - 400).abs().max() < 90  # 4.5 standard deviations


def authors_box(height, width, rng):
    for _ in range(100):
        area, ratio = rng.uniform(0.02, 0.4) * height * width, rng.uniform(0.3, 1 / 0.3)
        h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if h < height and w < width:
            return rng.randint(0, height - h), rng.randint(0, width - w), h, w
    raise AssertionError


def test_erased_boxes_follow_the_authors_distribution():
    from scipy.stats import ks_2samp

    count, rng = 6000, random.Random(0)
    black = torch.zeros(1, 48, 20, 3, dtype=torch.uint8)
    rows = torch.zeros(count, dtype=torch.int64)
    out = augment_images(black, rows, torch.randint(2**62, (count,)), **LEVELS)
    erased = out == torch.tensor(LEVELS["mean"]).view(3, 1, 1)
    assert torch.equal(erased.any(1), erased.all(1))
    erased = erased[erased.flatten(1).any(1), 0]
    assert abs(len(erased) / count - 0.5) < 0.03
    in_rows, in_columns = erased.any(2).int(), erased.any(1).int()
    boxes = in_rows.argmax(1), in_columns.argmax(1), in_rows.sum(1), in_columns.sum(1)
    assert torch.equal(erased.sum((1, 2)), boxes[2] * boxes[3])
    theirs = zip(*(authors_box(48, 20, rng) for _ in range(count)), strict=True)
    assert min(ks_2samp(a, b).pvalue for a, b in zip(boxes, theirs, strict=True)) > 1e-3


def test_an_output_depends_on_its_image_and_seed_alone(each_backend):
    images = pictures(3, 12, 8, each_backend.device)
    rows = torch.tensor([2, 0, 1])
    seeds = torch.tensor([5, -6, 7])
    batch = augment_images(images, rows, seeds, **LEVELS)
    assert_identical(
        augment_images(images[:1], torch.tensor([0]), seeds[1:2], **LEVELS)[0], batch[1]
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"images": torch.zeros(2, 4, 4, 3)}, TypeError, "expected uint8"),
        ({"images": pictures(2, 4, 4).permute(0, 3, 1, 2)}, ValueError, r"\[N, H, W, 3\]"),
        ({"rows": torch.tensor([0, 2])}, IndexError, r"0\.\.1, got 2"),
        ({"rows": torch.tensor([-1, 0])}, IndexError, "got -1"),
        ({"seeds": torch.tensor([1])}, ValueError, r"seeds: expected shape \[2\]"),
        ({"seeds": torch.ones(2)}, TypeError, "expected int64"),
        ({"mean": (0.5,)}, ValueError, "three finite numbers"),
        ({"std": (1, 0, 1)}, ValueError, "positive"),
        ({"pad": -1}, ValueError, "pad"),
        ({"flip": 1.5}, ValueError, "probabilities"),
        ({"dtype": torch.int32}, TypeError, "floating-point"),
    ],
)
def test_bad_arguments_say_what_was_expected(changes, error, message):
    arguments = {
        "images": pictures(2, 4, 4),
        "rows": torch.tensor([0, 1]),
        "seeds": torch.tensor([1, 2]),
    }
    with pytest.raises(error, match=message):
        augment_images(**arguments | LEVELS | changes)


def test_a_row_that_only_the_kernel_sees_makes_its_output_nan(each_backend, monkeypatch):
    if each_backend.backend == "cpu":
        pytest.skip("the C++ checks its rows itself")
    monkeypatch.setattr("cdkernels.ops.augment.check_id_range", lambda *_: None)
    out = augment_images(
        pictures(2, 4, 4, each_backend.device), torch.tensor([2**40, 1, -1]), **LEVELS
    )
    assert out.isnan().flatten(1).sum(1).tolist() == [48, 0, 48]
