"""Builds a re-identification network by name."""

from cdkernels._errors import InputError
from cdkernels.models import small
from cdkernels.models.reid import ReidNetwork


def create(
    arch: str, num_classes: int, *, idm: bool = True, height: int = 32, width: int = 32
) -> ReidNetwork:
    """A network with one batch norm for all domains; see `ReidNetwork.split_domains`."""
    if arch != "small":
        raise InputError(f"unknown architecture {arch!r}")
    pool = small.small_embedding(height, width)
    return ReidNetwork(
        small.small_stages(), pool, small.WIDTH, num_classes, small.CHANNELS if idm else ()
    )
