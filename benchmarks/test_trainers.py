"""What the trainers spend outside the network."""

import cProfile
import pstats
import zipfile

import pytest
from runs import result
from support import real_data

from cdkernels.data import read_domain


def test_reading_msmt17s_names(measure_once, tmp_path):
    with zipfile.ZipFile(real_data("lists/msmt17_lists.zip")) as lists:
        for member in lists.namelist():
            text, name = lists.read(member).decode(), member.split("/")[-1]
            (tmp_path / name).write_text(text)
            side = tmp_path / ("train" if name in ("list_train.txt", "list_val.txt") else "test")
            for file in text.split()[::2]:
                (side / file).parent.mkdir(parents=True, exist_ok=True)
                (side / file).touch()
    domain = measure_once(lambda: read_domain(tmp_path), "cpu")
    assert sum(map(len, domain.splits.values())) == 126441


DATA = {
    "idm": "--source identity/omniglot_western.npz --target identity/omniglot_brahmic.npz",
    "dgd": "--domain identity/omniglot_western.npz identity/omniglot_brahmic.npz --pipeline jstl",
    "agra": "--source classification/digits_mnist.npz --target classification/digits_optdigits.npz",
}
# (the end of the file's name, the function): samplers, loaders, checkpoints and logs.
OVERHEAD = {
    ("samplers.py", "_fill"),
    ("samplers.py", "augmentation_seeds"),
    ("features.py", "_prepared"),
    ("run.py", "_save"),
    ("run.py", "draw"),
    ("log.py", "write"),
}


@pytest.mark.parametrize("method", DATA)
def test_small_epochs(measure_once, tmp_path, method):
    """The share of Run.fit that is data loading and bookkeeping, under the profiler."""
    data = [real_data(word) if "/" in word else word for word in DATA[method].split()]
    command = "train", method, *data, "--epochs", 2, "--device", "cpu", "--out", tmp_path / "run"
    profile = cProfile.Profile()

    def share():
        timings = pstats.Stats(profile).stats.items()
        seconds = {
            (file.rsplit("/", 1)[-1], name): entry[3]
            for (file, _, name), entry in timings
            if "cdkernels" in file
        }
        overhead = sum(seconds[key] for key in OVERHEAD) / seconds["run.py", "fit"]
        return f"{overhead:.1%} loading and bookkeeping"

    assert measure_once(lambda: profile.runcall(result, *command), "cpu", share)
