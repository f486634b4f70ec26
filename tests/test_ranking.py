import pytest
from support import assert_near, golden

import cdkernels


@pytest.mark.parametrize("case", range(2))
def test_matches_the_authors(case):
    g = golden("ranking", f"case{case}")
    ids = g["q_ids"], g["g_ids"], g["q_cams"], g["g_cams"]
    cmc, mean_ap = cdkernels.evaluate_retrieval(g["q_feats"], g["g_feats"], *ids)
    assert_near(cmc, g["cmc"])
    assert_near(mean_ap, g["mAP"])
