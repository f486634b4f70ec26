"""Where decoded images are kept, and how a batch of them reaches the device."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cdkernels._console import warn
from cdkernels._files import cache_folder
from cdkernels.data.loading import cache
from cdkernels.data.loading.decoding import Decoder

GPU_SHARE = 0.15  # of a card's memory, for all the images on it together
SMALL_ARRAYS = 256 << 20  # arrays that decode to fewer bytes are not worth a file
BATCHES_AHEAD = 2
_PLACES = {"auto": "auto", "memory": "memory"} | dict.fromkeys(
    ("off", "none", "no", "false", "0", ""), "off"
)

_on_gpus: "weakref.WeakSet[Store]" = weakref.WeakSet()


def _decode_all(decoder: Decoder, place: str) -> cache.Decoded | None:
    is_small_array = decoder.images.are_arrays and cache.pixel_bytes(decoder) < SMALL_ARRAYS
    if place == "off":
        return None
    if place == "memory" or (place == "auto" and is_small_array):
        return cache.in_memory(decoder)
    folder = cache_folder() if place == "auto" else Path(place).expanduser()
    try:
        return cache.in_folder(decoder, folder)
    except OSError as error:
        warn(
            f"cannot keep decoded images in {folder} ({error}), so each batch decodes its own; see `cache`"
        )
        return None


def _fits_on(device: torch.device, nbytes: int) -> bool:
    held = [store.resident for store in _on_gpus]
    used = sum(tensor.nbytes for tensor in held if tensor is not None and tensor.device == device)
    return used + nbytes <= GPU_SHARE * torch.cuda.get_device_properties(device).total_memory


class Store:
    """A set's pixels. `place` is "auto", "memory", a folder, or "off" to decode them for each batch."""

    def __init__(self, decoder: Decoder, place: str, device: torch.device) -> None:
        self.images, self.framing, self._decoder = decoder.images, decoder.framing, decoder
        place = _PLACES.get(place.lower(), place)
        decoded = _decode_all(decoder, place)
        self._pixels = None if decoded is None else decoded[0]
        self.sizes = decoder.sizes if decoded is None else decoded[1]
        self.resident: Tensor | None = None
        may_move = place == "auto" and device.type == "cuda"
        if may_move and self._pixels is not None and _fits_on(device, self._pixels.nbytes):
            self.resident = torch.empty(self._pixels.shape, dtype=torch.uint8, device=device)
            for start in range(0, len(self._pixels), cache.ROWS_PER_BLOCK):
                rows = slice(start, start + cache.ROWS_PER_BLOCK)
                self.resident[rows] = torch.from_numpy(self._pixels[rows].copy())
            torch.cuda.synchronize(device)  # another stream will read it
            self._pixels = None
            _on_gpus.add(self)

    def fill(self, rows: np.ndarray, out: Tensor) -> None:
        if self.resident is not None:
            indices = torch.from_numpy(rows).to(out.device, non_blocking=True)
            torch.index_select(self.resident, 0, indices, out=out)
            return
        staged = (
            out if out.is_cpu else torch.empty(out.shape, dtype=out.dtype, pin_memory=out.is_cuda)
        )
        if self._pixels is None:
            self._decoder.fill(rows, staged.numpy())
        else:  # in any other mode NumPy would copy twice
            self._pixels.take(rows, axis=0, out=staged.numpy(), mode="clip")
        if staged is not out:
            out.copy_(staged, non_blocking=out.is_cuda)


def gathered(
    stores: Sequence[Store],
    plans: Sequence[Sequence[np.ndarray] | np.ndarray],
    device: torch.device,
) -> Iterator[Tensor]:
    """For each step, every store's rows in one uint8 buffer on the device.

    A thread works ahead. On a GPU it copies on a stream of its own, so copies overlap the steps.
    """
    framing = stores[0].framing
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def gather(step: Sequence[np.ndarray]) -> tuple[Tensor, torch.cuda.Event | None]:
        counts = list(map(len, step))
        if stream:
            # A new thread starts on GPU 0, where streams and pinned memory would open a context.
            torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            shape = sum(counts), framing.height, framing.width, 3
            buffer = torch.empty(shape, dtype=torch.uint8, device=device)
            for store, rows, part in zip(stores, step, buffer.split(counts), strict=True):
                store.fill(rows, part)
            return buffer, stream.record_event() if stream else None

    def ready(job: Future) -> Tensor:
        buffer, copied = job.result()
        if copied is not None:
            (current := torch.cuda.current_stream(device)).wait_event(copied)
            buffer.record_stream(current)
        return buffer

    if len(plans[0]) == 1 and stream is None:  # there is nothing to work ahead of
        yield gather([plan[0] for plan in plans])[0]
        return
    jobs: deque[Future] = deque()
    with ThreadPoolExecutor(1) as worker:
        for step in zip(*plans, strict=True):
            jobs.append(worker.submit(gather, step))
            if len(jobs) > BATCHES_AHEAD:
                yield ready(jobs.popleft())
        while jobs:
            yield ready(jobs.popleft())
