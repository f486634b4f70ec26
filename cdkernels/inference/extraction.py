"""Runs a network in eval mode over all of a loader's images."""

import operator
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from cdkernels import _distributed
from cdkernels._console import progress
from cdkernels._errors import NotFiniteError
from cdkernels.data.loading.loader import ImageLoader
from cdkernels.inference.cudnn import repeatable_convolutions
from cdkernels.nn.fusion import frozen_copy, is_frozen


@torch.no_grad()
@repeatable_convolutions()
def extract(
    loader: ImageLoader,
    network: nn.Module,
    call: Callable[..., Tensor] = operator.call,
    rows: np.ndarray | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """call(network, *inputs) in float32, for these rows or all. The ranks share the work.

    It runs a frozen copy, so the network is left as it is.
    """
    rows = np.arange(len(loader.images)) if rows is None else rows
    network = network if is_frozen(network) else frozen_copy(network)

    def own_share(rows: np.ndarray) -> Tensor:
        """Fills one buffer, since joining the batches would need the features' memory twice."""
        results, filled = torch.empty(0), 0
        with progress("features", len(rows), unit="image", leave=False, delay=2) as bar:
            for inputs in loader.inputs(rows):
                with torch.autocast(loader.device.type, dtype, enabled=dtype != torch.float32):
                    batch = call(network, *inputs).float()
                results = results if filled else batch.new_empty(len(rows), *batch.shape[1:])
                results[filled : filled + len(batch)] = batch
                filled += len(batch)
                bar.update(len(batch))
        return results

    results = _distributed.map_rows(own_share, rows)
    if not (finite := results.reshape(len(rows), -1).sum(1).isfinite()).all():
        culprit = rows[int((~finite).nonzero()[0])]
        raise NotFiniteError(f"the network gives NaN or infinity for {loader.images.name(culprit)}")
    return results
