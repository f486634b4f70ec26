import torch
from torch import Tensor, nn

from cdkernels._internals import is_recomputed
from cdkernels.ops._tensors import check_ids, check_shape


class XBM(nn.Module):
    """A cross-batch memory (Wang et al., CVPR 2020) of the latest features and their labels.

    A batch is never split: one that does not fit goes to the last slots and the cursor returns to 0.
    The cursor lives on the host, so enqueueing never waits for the device, and stays outside CUDA graphs
    and full-graph compilation. An empty memory moves to the device of its first batch.

    Args:
        memory_size: The number of rows.
        feature_size: Their width.
        dtype: A 16-bit type halves the storage.

    Raises:
        ValueError: A batch has another width, or more rows than the memory.

    Example:
        >>> import torch, cdkernels
        >>> memory = cdkernels.XBM(100, 16)
        >>> memory.enqueue_dequeue(torch.randn(8, 16), torch.arange(8))
        >>> features, labels = memory.get()
        >>> features.shape
        torch.Size([8, 16])
    """

    feats: Tensor
    targets: Tensor

    def __init__(
        self, memory_size: int, feature_size: int, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if memory_size < 1 or feature_size < 1:
            raise ValueError(f"expected positive sizes, got {memory_size} x {feature_size}")
        self.K, self.D = memory_size, feature_size
        self.register_buffer("feats", torch.zeros(memory_size, feature_size, dtype=dtype))
        self.register_buffer("targets", torch.zeros(memory_size, dtype=torch.int64))
        self.ptr = 0
        self.is_full = False

    def get(self) -> tuple[Tensor, Tensor]:
        """Views of the features and labels stored so far."""
        length = self.K if self.is_full else self.ptr
        return self.feats[:length], self.targets[:length]

    def enqueue_dequeue(self, feats: Tensor, targets: Tensor) -> None:
        """Stores features [N, D], detached, and their labels [N]."""
        if torch.compiler.is_compiling():
            # Traced, every value of the cursor would be a new graph.
            torch.compiler.disable(self._store)(feats, targets)
        elif not is_recomputed():
            self._store(feats, targets)

    def _store(self, feats: Tensor, targets: Tensor) -> None:
        check_shape("feats", feats, "N", self.D)
        rows = feats.shape[0]
        check_ids("targets", targets, rows)
        if rows > self.K:
            raise ValueError(
                f"expected a batch of at most {self.K} rows, the memory's size, got {rows}"
            )
        if feats.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "XBM cannot enqueue during CUDA graph capture: its cursor is on the host"
            )
        if self.ptr == 0 and not self.is_full:
            self.to(feats.device)
        fits = self.ptr + rows <= self.K
        end = self.ptr + rows if fits else self.K
        self.feats[end - rows : end] = feats.detach()
        self.targets[end - rows : end] = targets
        self.ptr = end if fits else 0
        self.is_full |= end == self.K

    def reset(self) -> None:
        """Empties the memory."""
        self.feats.zero_()
        self.targets.zero_()
        self.ptr, self.is_full = 0, False

    def drop_labels(self, start: int, stop: int | None = None) -> None:
        """Forgets the rows labelled start..stop-1, or `start` and above. Waits for the device."""
        labels = self.get()[1]
        dropped = (labels >= start) if stop is None else (labels >= start) & (labels < stop)
        if not dropped.any():
            return
        oldest_first = torch.arange(len(labels), device=labels.device).roll(-self.ptr)
        kept = oldest_first[~dropped[oldest_first]]
        feats, targets = self.feats[kept], self.targets[kept]
        self.reset()
        self._store(feats, targets)

    def clean_target_domain(self, source_classes: int, target_classes: int) -> None:
        """The IDM authors' name for dropping the labels that follow the source's."""
        self.drop_labels(source_classes, source_classes + target_classes)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.ptr, self.is_full])

    def set_extra_state(self, state: Tensor) -> None:
        self.ptr, self.is_full = int(state[0]), bool(state[1])

    def extra_repr(self) -> str:
        return f"{self.K}, {self.D}"
