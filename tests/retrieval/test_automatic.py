import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize

from cdkernels.retrieval.automatic import centred, suited_neighbours, widest_radius
from cdkernels.retrieval.index import neighbourhoods
from cdkernels.retrieval.knn.rows import as_unit_rows
from cdkernels.retrieval.variants import for_clustering


@pytest.mark.parametrize("noise", [0.05, 0.7])
def test_identities_are_found_behind_their_cameras(noise):
    ids, cameras = np.arange(600) // 30, np.arange(600) % 3
    x = torch.randn(20, 64)[ids] + 3 * torch.randn(3, 64)[cameras] + noise * torch.randn(600, 64)
    rows = centred(as_unit_rows(normalize(x)), cameras)
    _, labels = widest_radius(neighbourhoods(rows, for_clustering("spcl", 600, 30, 6)), 4)
    assert adjusted_rand_score(ids, labels) > 0.95


def test_identical_rows_keep_a_direction():
    rows = centred(as_unit_rows(normalize(torch.ones(9, 4))), np.arange(9))
    torch.testing.assert_close(rows[:], torch.full((9, 4), 0.5))


@pytest.mark.parametrize(("people", "images"), [(10, 100), (5, 40), (3, 20)])
def test_a_few_people_with_many_images_each_stay_whole(people, images):
    ids = np.arange(people * images) // images
    x = normalize(torch.randn(people, 64)[ids] + 0.1 * torch.randn(len(ids), 64))
    definition = for_clustering("spcl", len(ids), suited_neighbours(len(ids)), 6)
    _, labels = widest_radius(neighbourhoods(centred(as_unit_rows(x), None), definition), 4)
    assert adjusted_rand_score(ids, labels) > 0.95
