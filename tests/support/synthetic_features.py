import numpy as np
import torch


def identity_features(ids, width, noise=2.0):
    """Unit rows about one centre per id. Like a trained network's, they vary in few directions."""
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(int(ids.max()) + 1, 128, generator=generator)[ids]
    latent += noise / 2 * torch.randn(latent.shape, generator=generator)
    x = latent @ torch.randn(128, width, generator=generator)
    return x.div_(x.norm(dim=1, keepdim=True))


def hard_features(rows, width=256, dtype=torch.float32):
    """20 rows per identity: a normal centre plus 0.8 of noise, with coordinate i scaled by i^-0.4."""
    generator, scale = torch.Generator().manual_seed(0), torch.arange(1, width + 1) ** -0.4
    centres = torch.randn(rows // 20, width, generator=generator)
    ids, x = torch.randperm(rows, generator=generator) // 20, torch.empty(rows, width, dtype=dtype)
    for block, own in zip(x.split(50_000), ids.split(50_000), strict=True):
        noisy = centres[own] + 0.8 * torch.randn(block.shape, generator=generator)
        block[:] = torch.nn.functional.normalize(noisy * scale)
    return x


def pairwise_f1(got, want):
    """Over the pairs that share a cluster. An outlier shares none."""

    def pairs(*labellings):
        labels = np.stack(labellings, 1)
        sizes = np.unique(labels[(labels >= 0).all(1)], axis=0, return_counts=True)[1]
        return int((sizes * (sizes - 1) // 2).sum())

    return 2 * pairs(got, want) / (pairs(got) + pairs(want))
