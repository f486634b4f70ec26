import subprocess
import sys

PROGRAM = """
import sys, pytest, torch, cdkernels

rank, store = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
gather = cdkernels.GatherRows(enabled=True)
assert gather(torch.full((2, 1), rank)).flatten().tolist() == [0, 0, 1, 1]
with pytest.raises(ValueError, match="got 3 to 4"):
    gather(torch.ones(3 + rank, 1))
torch.distributed.destroy_process_group()
"""


def test_unequal_shares_raise_in_every_process(tmp_path):
    commands = ([sys.executable, "-c", PROGRAM, rank, tmp_path / "store"] for rank in "01")
    processes = list(map(subprocess.Popen, commands))
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
