"""Under torchrun, trains the commands in a JSON file and checks each stage's gradients."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed.nn  # imported later, it would keep the group and its threads alive
from torch import distributed, nn

from cdkernels.cli import main
from cdkernels.trainers import loop

optimise = loop.Run._optimise


def checked(self, stage, losses, *arguments):
    """DistributedDataParallel itself raises in the second step if a gradient did not come."""
    assert not losses.find_unused_parameters
    means = optimise(self, stage, losses, *arguments)
    unused = set(stage.unused_parameters())
    for name, parameter in losses.named_parameters():
        is_idle = parameter in unused or not parameter.requires_grad or name.endswith(".spare")
        assert (parameter.grad is None) == is_idle, (stage.name, name)
    weights = nn.utils.parameters_to_vector(p.contiguous() for p in losses.parameters()).detach()
    distributed.broadcast(firsts := weights.clone(), 0)
    assert torch.equal(weights, firsts), stage.name
    return means


def give_timms_models_a_spare_parameter():
    import timm

    def create_model(*arguments, create=timm.create_model, **options):
        model = create(*arguments, **options)
        model.spare = nn.Parameter(torch.ones(3))
        return model

    timm.create_model = create_model


if __name__ == "__main__":
    commands = json.loads(Path(sys.argv[1]).read_text())
    if any("timm/" in word for command in commands for word in command):
        give_timms_models_a_spare_parameter()
    loop.Run._optimise, loop.try_drawing = checked, lambda *_: None
    distributed.init_process_group("gloo")
    for command in commands:
        assert not main(command), command
    distributed.destroy_process_group()
