"""Decoded images: the same pixels wherever they are kept, and never stale or damaged ones."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import GPU, assert_identical, assert_near
from support.runs import write_digit_files
from torchvision.transforms import v2

from cdkernels import _distributed
from cdkernels._files import cache_folder, make_room, mark_in_use
from cdkernels.data import read_images
from cdkernels.data.loading import cache, store
from cdkernels.data.loading.decoding import Framing
from cdkernels.data.loading.levels import CAFFE_MEAN, IMAGENET_MEAN, IMAGENET_STD
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.trainers.methods.dgd.settings import DgdSettings
from cdkernels.trainers.methods.idm.settings import IdmSettings


@pytest.fixture
def files(tmp_path):
    rng, files = np.random.default_rng(0), [tmp_path / "images" / f"{k}.jpg" for k in range(9)]
    files[0].parent.mkdir()
    for k, file in enumerate(files):
        Image.fromarray(rng.integers(256, size=(40 + k, 15 + k, 3), dtype=np.uint8)).save(file)
    return files


def loader_of(files, augment=True, kind=IdmSettings, **changes):
    values = {"recipe": "paper", "arch": "small", "weights": "none", "height": 32, "width": 16}
    settings = kind.from_recipe(**values | {"cache": files[0].parent.parent / "cache"} | changes)
    return ImageLoader(read_images(files[0].parent)["images"], settings.loading, augment)


def plain(loader):
    return torch.cat([x for (x,) in loader.inputs(np.arange(len(loader.images)))]).cpu()


def batches(*loaders):
    rng = np.random.default_rng(0)
    draws = [BatchPlan(loader, rng.integers(9, size=(5, 4)), rng) for loader in loaders]
    return torch.stack([x for (x,) in augmented(*draws)]).cpu()


@pytest.fixture
def decodes(monkeypatch):
    """The rows decoded from now on."""
    rows = []

    def counted(self, images, row, decode=Framing.decode):
        rows.append(row)
        return decode(self, images, row)

    monkeypatch.setattr(Framing, "decode", counted)
    return rows


def test_inputs_are_those_of_torchvision(files):
    def resized(size, resample):
        return torch.stack(
            [v2.functional.pil_to_tensor(Image.open(f).resize(size, resample)) for f in files]
        )

    want = v2.functional.normalize(
        resized((16, 32), Image.BICUBIC) / 255, IMAGENET_MEAN, IMAGENET_STD
    )
    assert_near(plain(loader_of(files)), want, 1e-6)
    window = v2.functional.center_crop(resized((24, 48), Image.BILINEAR), (32, 16))
    assert_near(
        plain(loader_of(files, kind=DgdSettings)),
        window.flip(1) - torch.tensor(CAFFE_MEAN).view(3, 1, 1),
        1e-6,
    )


@pytest.mark.parametrize(
    "changes", [{"cache": "off"}, {"cache": "memory"}, {"cache": "auto"}, {"workers": 0}], ids=str
)
def test_batches_depend_on_neither_the_place_nor_the_workers(changes, files):
    assert_identical(
        batches(loader_of(files, **changes), loader_of(files)), batches(*[loader_of(files)] * 2)
    )
    assert (loader_of(files, **changes).store(True).resident is not None) == (
        GPU and changes == {"cache": "auto"}
    )


def test_processes_share_out_one_batch(files, monkeypatch):
    loaders, whole = [loader_of(files)] * 2, batches(*[loader_of(files)] * 2)
    monkeypatch.setattr(_distributed, "world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(_distributed, "rank", lambda rank=rank: rank)
        assert_identical(batches(*loaders), whole.unflatten(1, (2, 2, 2))[:, :, rank].flatten(1, 2))


def test_a_later_run_decodes_nothing_even_if_the_images_moved(files, decodes, tmp_path):
    want = plain(loader_of(files))
    moved = files[0].parent.rename(tmp_path / "moved")
    assert_identical(plain(loader_of([moved / "0.jpg"])), want)
    assert sorted(decodes) == list(range(9))


def test_images_used_once_are_streamed(files, tmp_path):
    assert_identical(
        plain(loader_of(files, False, cache="off")), plain(loader_of(files, cache="memory"))
    )
    assert not (tmp_path / "cache").exists()


def test_a_changed_image_is_noticed_even_with_its_old_size_and_time(tmp_path):
    files = write_digit_files(tmp_path / "images", ["{row}.bmp"] * 3)
    before, stamp = plain(loader_of(files)), files[0].stat()
    files[0].write_bytes(files[1].read_bytes())
    os.utime(files[0], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert_identical(plain(loader_of(files)), before[[1, 1, 2]])


@pytest.mark.parametrize("damage", ["cut", "zeroed", "killed writer"])
def test_a_damaged_file_is_written_anew(damage, files, tmp_path):
    want = plain(loader_of(files))
    (file,) = (tmp_path / "cache").glob("*.pixels")
    contents = file.read_bytes()
    file.unlink()
    broken = file.with_name(f"{file.name}.partial") if damage == "killed writer" else file
    broken.write_bytes(contents[:5000] + (bytes(100) + contents[5100:]) * (damage == "zeroed"))
    assert_identical(plain(loader_of(files)), want)
    assert (file.read_bytes(), list(file.parent.glob("*.partial"))) == (contents, [])


def test_a_full_disk_warns_and_streams(files, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    want = plain(loader_of(files, cache="memory"))
    monkeypatch.setattr(os, "fsync", full)
    assert_identical(plain(loader_of(files)), want)
    assert "cdkernels: warning: cannot keep decoded images" in capsys.readouterr().err
    assert list((tmp_path / "cache").glob("*.pixels*")) == []


WRITER = """
import sys, time, zlib
from pathlib import Path
from cdkernels.data import read_images
from cdkernels.data.loading import cache
from cdkernels.data.loading.decoding import Decoder, Framing
decoder = Decoder(read_images(Path(sys.argv[1]))["images"], Framing(32, 16), 1)
decoder.fill = lambda *args, fill=decoder.fill: (print("decodes"), time.sleep(1), fill(*args))
print(zlib.crc32(cache.in_folder(decoder, Path(sys.argv[2]))[0]))
"""


def test_of_two_writers_at_once_one_decodes(files, tmp_path):
    command = [sys.executable, "-c", WRITER, files[0].parent, tmp_path / "cache"]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    words = [word for writer in writers for word in writer.communicate()[0].split()]
    assert (words.count("decodes"), len(words), len(set(words))) == (1, 3, 2)


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("CDKERNELS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "cdkernels"


def test_a_set_may_pass_the_range_of_numpys_integers():
    """NumPy 1 has 32 bits on Windows, which Market-1501's pixels come near."""
    decoder = SimpleNamespace(images=range(2**50), framing=Framing(256, 128))
    assert cache.pixel_bytes(decoder) == 3 * 2**65


def test_the_loaders_thread_chooses_its_gpu_before_any_other_call(monkeypatch):
    device, own, seen = torch.device("cuda:3"), threading.local(), []

    def noting(result):
        def call(*_, **__):
            seen.append(getattr(own, "device", torch.device("cuda:0")))
            return result

        return call

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Mock(device=device))
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(own, "device", device))
    monkeypatch.setattr(torch.cuda, "stream", noting(contextlib.nullcontext()))
    monkeypatch.setattr(torch, "empty", noting(Mock(split=lambda counts: counts)))
    pixels = SimpleNamespace(framing=Framing(4, 4), fill=noting(None))
    assert len(list(store.gathered([pixels], [np.zeros((5, 2), np.int64)], device))) == 5
    assert seen == [device] * 15
    assert not hasattr(own, "device")


def test_a_full_cache_drops_the_oldest_file_that_is_not_in_use(tmp_path):
    for age, name in enumerate("abcd"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (age, age))
    with (tmp_path / "a").open("rb") as used:
        mark_in_use(used)
        os.utime(tmp_path / "a", (0, 0))
        make_room(list(tmp_path.iterdir()), 30)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "c", "d"]
