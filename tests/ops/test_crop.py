import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_near, golden

import cdkernels
from cdkernels.data.faces import geometry as faces
from cdkernels.data.image_set import ImageSet
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.trainers.methods.agra.settings import AgraSettings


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


def prepared(images, preprocessing, seed=None, **settings):
    settings = AgraSettings.from_recipe(
        recipe="paper", preprocessing=preprocessing, device="cpu", **settings
    )
    loader, rows = ImageLoader(images, settings.loading), np.zeros((1, 16), int)
    batches = (
        loader.inputs(rows[0, :1])
        if seed is None
        else augmented(BatchPlan(loader, rows, np.random.default_rng(seed)))
    )
    return next(batches)


def test_pixels_match_the_authors():
    case = golden("agra_crop", "image")
    images = ImageSet(case["rgb"].numpy()[None], boxes=case["bbox"].numpy()[None])
    assert (prepared(images, "zoom")[0][0] - case["out"]).abs().max() <= 0.02


@pytest.mark.parametrize("preprocessing", ["warp", "zoom"])
def test_landmarks_follow_the_augmentation(preprocessing):
    pixels = np.zeros((1, 112, 112, 3), np.uint8)
    pixels[0, 62:70, 34:42] = 255
    images = ImageSet(
        pixels, boxes=np.array([[10, 10, 100, 100]]), landmarks=np.full((1, 5, 2), (38, 66))
    )
    batch, cells = prepared(images, preprocessing, seed=0)
    assert len(cells.unique(dim=0)) > 3
    for x, own_cells in zip(batch, cells, strict=True):
        centre = (x[0] > x[0].max() / 2).nonzero().float().mean(0).flip(0) / 4
        assert (centre - own_cells[0] - 0.5).abs().max() < 0.8


@pytest.mark.parametrize("swap_sides", [False, True])
def test_a_zoomed_batch_holds_crops_that_the_authors_could_draw(swap_sides):
    y, x = np.mgrid[:90, :120]
    pixels = np.stack([2 * x, 2 * y, x + y], -1).astype(np.uint8)
    box = np.array([8, 30, 58, 85])
    points = np.array([[20, 45], [45, 47], [33, 58], [24, 70], [43, 72]])
    images = ImageSet(pixels[None], boxes=box[None], landmarks=points[None])
    batch, cells = prepared(images, "zoom", 1, normalization="unit", swap_sides=swap_sides)
    possible = []
    for zoom in itertools.product(range(-5, 6), repeat=2):
        crop = faces.crop_box(box, (120, 90), zoom)
        face = (
            np.asarray(
                Image.fromarray(pixels).crop(crop.tolist()).resize((112, 112), Image.BILINEAR)
            )
            / 255
        )
        inside, size = points - crop[:2], crop[2:] - crop[:2]
        mirrored = (inside * (-1, 1) + (size[0], 0))[faces.MIRRORED if swap_sides else slice(None)]
        possible.append((face, faces.landmark_cells(inside, size, 28)))
        possible.append((face[:, ::-1], faces.landmark_cells(mirrored, size, 28)))
    for got, got_cells in zip(batch.permute(0, 2, 3, 1).numpy(), cells, strict=True):
        face, want_cells = min(possible, key=lambda pair: np.abs(pair[0] - got)[::8, ::8].mean())
        assert np.abs(face - got).mean() < 0.5 / 255
        assert got_cells.tolist() == want_cells.tolist()
