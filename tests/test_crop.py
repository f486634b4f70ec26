import numpy as np
import pytest
import torch
from support import assert_near, golden

import cdkernels
from cdkernels.data import faces
from cdkernels.data.image_set import ImageSet
from cdkernels.data.levels import Levels


@pytest.mark.parametrize("number", range(4))
def test_patches_match_the_authors(target, number):
    case = golden("agra_crop", f"case{number}", target.device)
    out = cdkernels.crop_landmarks(case["x"].requires_grad_(), case["locations"])
    out.backward(case["grad_out"])
    assert torch.equal(out, case["out"])
    assert_near(case["x"].grad, case["grad_x"], 1e-6)


def test_landmarks_on_and_past_the_border_crop_zeros(each_backend):
    locations = torch.tensor([[[0, 0], [27, 27], [30, 5], [31, 5], [-1000, 10**12]]])
    out = cdkernels.crop_landmarks(torch.ones(1, 1, 28, 28, device=each_backend.device), locations)
    assert out.sum((2, 3, 4)).tolist() == [[16, 16, 7, 0, 0]]


def test_boxes_and_cells_match_the_authors():
    case = {key: value.numpy() for key, value in golden("agra_crop", "prep").items()}
    for row in range(len(case["size"])):
        box = faces.crop_box(case["bbox"][row], case["size"][row], case["offset"][row])
        points, size = case["landmarks"][row] - box[:2], box[2:] - box[:2]
        points[:, 0] = size[0] - points[:, 0] if case["flip"][row] else points[:, 0]
        assert box.tolist() == case["box"][row].tolist()
        assert faces.landmark_cells(points, size, 28).tolist() == case["out"][row].tolist()


def test_pixels_match_the_authors():
    case = golden("agra_crop", "image")
    images = ImageSet(case["rgb"].numpy()[None], boxes=case["bbox"].numpy()[None])
    assert (
        faces.FaceTransform(112, 28, Levels())(images, 0, False)[0] - case["out"]
    ).abs().max() <= 0.02


@pytest.mark.parametrize("small", [False, True])
def test_landmarks_follow_the_augmentation(small):
    pixels = np.zeros((1, 112, 112, 3), np.uint8)
    pixels[0, 62:70, 34:42] = 255
    images = ImageSet(
        pixels, boxes=np.array([[10, 10, 100, 100]]), landmarks=np.full((1, 5, 2), (38, 66))
    )
    for seed in np.random.default_rng(0).integers(2**64, size=(8, 1, 1), dtype=np.uint64):
        if small:
            x, cells = (
                t[0]
                for t in next(
                    faces.SmallFaceLoader(images, 112, 28, Levels("per-image")).batches(
                        np.zeros((1, 1), int), seed
                    )
                )
            )
        else:
            x, cells = faces.FaceTransform(112, 28, Levels())(images, 0, True)
        centre = (x[0] > x[0].max() / 2).nonzero().float().mean(0).flip(0) / 4
        assert (centre - cells[0] - 0.5).abs().max() < 0.8
