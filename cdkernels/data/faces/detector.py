"""Finds a photograph's face and its five landmarks, with OpenCV's YuNet (Wu, Peng and Yu, 2023)."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from cdkernels._errors import InputError

REPOSITORY, MODEL = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
CANVAS = 640  # the model's own size; OpenCV 5 runs it at no other
# It finds faces of about 10 to 300 pixels. A portrait's needs the small size, and a crowd's the large.
SIDES = (256, 640)


class Face(NamedTuple):
    box: np.ndarray  # left, top, right, bottom
    landmarks: np.ndarray  # [5, 2]: the eyes, the nose and the mouth corners, image's left first


def _model_file(given: Path | None) -> Path:
    if given is not None:
        if not given.is_file():
            raise InputError(f"{given}: no such file")
        return given
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, MODEL))
    except Exception as error:  # the hub's client has many kinds
        raise InputError(
            f"cannot fetch {MODEL} from {REPOSITORY} on the Hugging Face Hub; download it, and give "
            f"it as `detector` ({type(error).__name__})"
        ) from error


class Detector:
    def __init__(self, model: Path | None, threshold: float) -> None:
        file = _model_file(model)
        contents = np.frombuffer(file.read_bytes(), np.uint8)
        no_configuration = np.empty(0, np.uint8)
        try:
            self._network = cv2.FaceDetectorYN.create(
                "onnx", contents, no_configuration, (CANVAS, CANVAS), threshold
            )
        except cv2.error as error:
            raise InputError(f"{file}: not a YuNet model in ONNX format") from error

    def faces(self, picture: Image.Image) -> list[Face]:
        """The largest first, in the picture's own pixels."""
        for side in SIDES:
            canvas = Image.new("RGB", (CANVAS, CANVAS))
            scale = side / max(picture.size)
            size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
            canvas.paste(picture.resize(size, Image.Resampling.BILINEAR))
            _, found = self._network.detect(np.ascontiguousarray(np.asarray(canvas)[..., ::-1]))
            if found is not None:
                break
        else:
            return []
        # A row is x, y, width, height, five points and a score.
        rows = found[np.argsort(-found[:, 2] * found[:, 3], kind="stable"), :14] / scale
        return [Face(np.append(row[:2], row[:2] + row[2:4]), row[4:].reshape(5, 2)) for row in rows]
