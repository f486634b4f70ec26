"""Counts the bytes of the storages that are alive, without saved-tensor hooks."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Follows the storages that ops make within the block."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._seen = 0, 0, weakref.WeakSet()

    def _release(self, size):
        self.now -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for values, are_new in (((args, kwargs), False), (result, True)):
            for tensor in filter(torch.is_tensor, tree_leaves(values)):
                storage = tensor.untyped_storage()
                if are_new and storage not in self._seen and not tensor.is_meta:
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self._release, storage.nbytes())
                self._seen.add(storage)
        self.peak = max(self.peak, self.now)
        return result


def activation_bytes(model, images, dtype=torch.float32, forward=None):
    """What is held after forward, and the peak of the step, both with the images.

    Gradients go into buffers that exist already. Autocast's copies of the weights do not grow with
    the batch, so they are taken off.
    """
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    is_cast = dtype != torch.float32
    with LiveBytes() as live:
        with torch.autocast(images.device.type, dtype, enabled=is_cast):
            loss = (forward or model)(images.clone()).float().square().mean()
        held = live.now
        loss.backward()
    copies = is_cast * 2 * sum(p.numel() for p in model.parameters() if p.dim() > 1)
    return held - copies, live.peak - copies
