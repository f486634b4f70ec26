"""Reading a data set's folders. The time should grow in step with the number of files."""

import os
import tempfile
import zipfile
from pathlib import Path

from harness import OURS
from support import real_data

from cdkernels.data import read_domain

MEMORY = Path("/dev/shm")


def test_reading_msmt17s_names(measure_once, tmp_path):
    with zipfile.ZipFile(real_data("lists/msmt17_lists.zip")) as lists:
        for member in lists.namelist():
            text, name = lists.read(member).decode(), member.split("/")[-1]
            (tmp_path / name).write_text(text)
            side = tmp_path / ("train" if name in ("list_train.txt", "list_val.txt") else "test")
            for file in text.split()[::2]:
                (side / file).parent.mkdir(parents=True, exist_ok=True)
                (side / file).touch()

    def check(domains):
        assert sum(map(len, domains[OURS].splits.values())) == 126441

    measure_once({OURS: lambda: read_domain(tmp_path)}, "cpu", check)


def write_people(root, files):
    """Links to a few empty files, which are quick to make."""
    for identity in range(files // 100):
        (folder := root / "train" / f"{identity:05}").mkdir(parents=True)
        (first := folder / f"{identity:05}_c1s1_000000.jpg").touch()
        for shot in range(1, 100):
            os.link(first, f"{folder}/{identity:05}_c{shot % 6}s1_{shot:06}.jpg")
    return root


def test_listing_1200000_files(compare):
    with tempfile.TemporaryDirectory(dir=MEMORY if MEMORY.is_dir() else None) as folder:
        large, small = (write_people(Path(folder, str(n)), n) for n in (1_200_000, 120_000))
        assert len(read_domain(small).splits["train"]) == 120_000
        contenders = {
            OURS: lambda: read_domain(large),
            "cdkernels, 120,000 files": lambda: read_domain(small),
        }
        compare(contenders, rounds=3, warm_up=0)
