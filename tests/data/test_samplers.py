import numpy as np

from cdkernels.data.loading.samplers import identity_batches


def test_a_pass_visits_each_identity_once_and_prefers_other_cameras():
    ids, cameras = np.repeat([3, -1, 0, 7, 5], 10), np.tile([0, 1], 25)
    rows = identity_batches(ids, cameras, 6, 8, 4, np.random.default_rng(0)).reshape(3, 4, 4)
    assert (np.sort(ids[rows[..., 0]]) == [0, 3, 5, 7]).all()
    assert (ids[rows] == ids[rows[..., :1]]).all()
    assert (cameras[rows[..., 1:]] != cameras[rows[..., :1]]).all()
    assert all(len(set(group)) == 4 for group in rows.reshape(-1, 4))


def test_small_identities_repeat_images_without_shifting_the_groups():
    ids = np.array([0, 1, 1])
    for group in identity_batches(ids, None, 5, 8, 4, np.random.default_rng(0)).reshape(-1, 4):
        assert group.tolist() in ([0, 0, 0, 0], [1, 2, 2, 2], [2, 1, 1, 1])
