"""Pictures with transparency or 16 bits."""

import numpy as np
import pytest
from PIL import Image

from cdkernels import InputError
from cdkernels.data.pictures import open_picture


def test_a_transparent_grey_level_is_white_and_broken_tags_do_not_count(tmp_path):
    levels = Image.fromarray(np.array([[0, 32768]], np.uint16))
    levels.save(tmp_path / "a.png", transparency=0, exif=b"Exif\0\0broken")
    assert np.asarray(open_picture(str(tmp_path / "a.png")))[0, :, 0].tolist() == [255, 128]


@pytest.mark.parametrize(
    ("suffix", "channels"), [(".png", 1), (".png", 3), (".png", 4), (".ppm", 3)]
)
def test_12_bits_in_a_16_bit_file_are_refused(suffix, channels, tmp_path):
    levels = np.full((40, 40, channels), 4095, np.uint16)
    levels[..., 3:] = 65535  # opaque
    levels[0, 0] = 65535  # a stuck pixel
    (file := tmp_path / f"a{suffix}").write_bytes(
        pytest.importorskip("cv2").imencode(suffix, levels)[1]
    )
    with pytest.raises(InputError, match="would be dark"):
        open_picture(str(file))


def test_a_dark_subject_on_white_uses_all_16_bits(tmp_path):
    Image.fromarray(np.array([[65535, 65535, 2560]], np.uint16)).save(tmp_path / "a.png")
    assert np.asarray(open_picture(str(tmp_path / "a.png")))[0, :, 0].tolist() == [255, 255, 10]


def test_a_16_bit_tiff_may_count_from_white(tmp_path):
    Image.fromarray(np.array([[0, 32768]], np.uint16)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert np.asarray(open_picture(str(tmp_path / "a.tif")))[0, :, 0].tolist() == [255, 127]
