import pytest
import torch
from torch import distributed

import cdkernels


def gather_equal_and_unequal_shares(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    gather = cdkernels.GatherRows(enabled=True)
    assert gather(torch.full((2, 1), rank)).flatten().tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="got 3 to 4"):
        gather(torch.ones(3 + rank, 1))
    distributed.destroy_process_group()


def test_unequal_shares_raise_in_every_process(tmp_path):
    torch.multiprocessing.spawn(gather_equal_and_unequal_shares, (tmp_path / "store",), 2)
