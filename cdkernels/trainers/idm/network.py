from typing import Any

from cdkernels._errors import InputError
from cdkernels.models.catalogue import create
from cdkernels.models.reid import ReidNetwork


def split_domains(network: ReidNetwork, mix_at: int | None) -> None:
    try:
        network.split_domains(mix_at)
    except ValueError as error:
        raise InputError(f"--{error}") from error


def rebuild(architecture: dict[str, Any]) -> ReidNetwork:
    """The untrained network that a checkpoint's `architecture` describes."""
    network = create(**architecture["create"])
    if architecture["dsbn"]:
        split_domains(network, architecture["mix_at"])
    return network
