"""Runs a trained model over the images that a command names."""

import argparse

import torch
from torch import Tensor

from cdkernels._files import as_text_cell
from cdkernels.data import read_images
from cdkernels.trainers.agra import note_fixed_points
from cdkernels.trainers.features import Deployed, Feed


def apply_model(
    model: Deployed, arguments: argparse.Namespace, output: int
) -> tuple[list[str], Tensor]:
    """Each image's name for a CSV file, and its features (output 0) or logits (1)."""
    parts, source = read_images(arguments.images, arguments.split), arguments.images
    if model.classes is not None:
        note_fixed_points(source, *parts.values())

    def chosen(*inputs: Tensor) -> Tensor:
        result = model.network(*inputs)
        return (result if model.classes is None else result[output]).cpu()

    folder = f"{source if source.is_dir() else source.parent}/"
    names = [
        f"{split} {row}" if part.images.dtype != object else part.name(row).removeprefix(folder)
        for split, part in parts.items()
        for row in range(len(part))
    ]
    values = torch.cat(
        [Feed(part, model.settings).apply(chosen, model.place) for part in parts.values()]
    )
    return list(map(as_text_cell, names)), values
