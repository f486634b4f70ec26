import pytest
from support import assert_near, golden

import cdkernels


@pytest.mark.parametrize("case", range(4))
def test_matches_the_authors(case):
    g = golden("jaccard", f"case{case}")
    k1, k2 = int(g["k1"]), int(g["k2"])
    assert_near(cdkernels.compute_jaccard_distance(g["x"], k1, k2), g["dist"])
    labels = cdkernels.pseudo_labels(g["x"], k1, k2, g["eps"].item(), int(g["min_samples"]))
    assert_near(labels, g["labels"])
