"""Blocks in the styles of re-identification repositories, and blocks that could mislead `fuse`."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 4


def conv():
    return nn.Conv2d(WIDTH, WIDTH, 1)


class HalfInstanceNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.half_width = WIDTH // 2
        self.IN, self.BN = nn.InstanceNorm2d(WIDTH // 2, affine=True), nn.BatchNorm2d(WIDTH // 2)

    def forward(self, x):
        halves = torch.split(x, self.half_width, 1)
        return torch.cat((self.IN(halves[0].contiguous()), self.BN(halves[1].contiguous())), 1)


class NormWithOptions(nn.BatchNorm2d):
    def __init__(self, width, bias_freeze=False):
        super().__init__(width)
        self.bias.requires_grad_(not bias_freeze)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = conv(), nn.BatchNorm2d(WIDTH)
        self.conv2, self.bn2 = conv(), NormWithOptions(WIDTH, bias_freeze=True)
        self.downsample = nn.Sequential(conv(), nn.BatchNorm2d(WIDTH))
        self.relu, self.se, self.IN, self.flag = nn.ReLU(inplace=True), nn.Identity(), None, True

    def forward(self, x):
        residual = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.conv2(out)
        out = self.bn2(out)
        out = self.se(out)
        if self.downsample is not None:
            residual = self.downsample(x)
        out += residual
        if self.IN is not None:
            out = self.IN(out)
        return self.relu(out)


class IbnA(Block):
    def __init__(self):
        super().__init__()
        self.bn1 = HalfInstanceNorm()


class IbnB(Block):
    def __init__(self):
        super().__init__()
        self.IN = nn.InstanceNorm2d(WIDTH)


class WithHelper(Block):
    def tail(self, out, shortcut, final=True):
        total = shortcut + self.bn2(self.conv2(out))
        return total.relu() if final else total

    def forward(self, x, scale=2.0):
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        rows, channels, _, _ = out.shape
        return self.tail(out, x).view(rows, channels, -1)[..., ::2] * scale


class TheirDsbn(nn.Module):
    def __init__(self):
        super().__init__()
        self.BN_S, self.BN_T, self.BN_mix = (nn.BatchNorm2d(WIDTH) for _ in range(3))

    def forward(self, x):
        if not self.training:
            return self.BN_T(x)
        assert x.size(0) % 3 == 0
        parts = torch.split(x, int(x.size(0) / 3), 0)
        return torch.cat((self.BN_S(parts[0]), self.BN_T(parts[1]), self.BN_mix(parts[2])), 0)


class DsbnInAnotherOrder(TheirDsbn):
    def forward(self, x):
        if not self.training:
            return self.BN_T(x)
        parts = x.chunk(3)
        return torch.cat((self.BN_S(parts[0]), self.BN_mix(parts[1]), self.BN_T(parts[2])))


class DsbnWithSwitch(TheirDsbn):
    flag = True

    def forward(self, x):
        return TheirDsbn.forward(self, x) if self.flag else self.BN_S(x)


class AddsToAnAlias(Block):
    def forward(self, x):
        x = self.conv1(x)
        alias = x
        alias += self.bn1(self.conv2(x.clone()))
        return self.relu(alias) + x


class AliasesItsNorm(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        kept = self.se(out)
        out += x
        return self.relu(out) * 2 + kept


class StoresAFeature(Block):
    def forward(self, x):
        self.feat = self.bn1(self.conv1(x))
        return torch.relu(self.feat) + self.feat


class StopsTheGradient(Block):
    def forward(self, x):
        with torch.no_grad():
            out = self.relu(self.bn1(self.conv1(x)))
        return out + self.conv2(x)


class SwitchesTheGradient(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        torch.set_grad_enabled(False)
        shortcut = self.conv2(x)
        torch.set_grad_enabled(True)
        return out + shortcut


class DependsOnTheMode(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        return self.relu(out) if self.training else self.relu(out + x)


class DependsOnAFlag(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        if self.flag and self.conv1.kernel_size == self.conv2.kernel_size:
            out = self.relu(out)
        return out


class DrawsALot(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        return self.relu(out) if random.random() < 0.5 else out


class ShortcutChangesTheInput(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)  # or torch's own backward would refuse

    def forward(self, x):
        y = self.conv1(x.detach())
        return self.relu(self.bn1(y) + self.relu(y)) * x


class NormalisesItsArgument(ShortcutChangesTheInput):
    def forward(self, x):
        y = x.detach().clone()
        return self.bn1(y).add(self.relu(y)).relu() * x


class CallsOneNormTwice(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        other = self.bn1(self.conv2(x) + 3) * 2
        return self.relu(out + other)


class SharesANormWithTorch(Block):
    def forward(self, x):
        return self.bn1(self.conv1(x)) * self.relu(self.bn1(self.conv2(x)))


class ReadsTheStatistics(Block):
    def forward(self, x):
        mean = self.bn1.running_mean
        out = self.bn1(self.conv1(x))
        return self.relu(out + (x + mean[:, None, None]))


class Broadcasts(Block):
    def forward(self, x):
        small = self.bn1(self.conv1(x.mean((2, 3), keepdim=True)))
        return torch.relu(small + x) + torch.relu(self.bn2(self.conv2(x)) + x[:1])


class ScalesTheAddend(Block):
    def forward(self, x):
        return torch.add(self.bn1(self.conv1(x)), x, alpha=2).relu() + (self.bn2(x) + 1).relu()


class DiscardsTheRelusResult(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        self.relu(out)
        return out


class ChangesTheResidual(Block):
    def forward(self, x):
        shortcut = self.conv2(x)
        out = self.bn1(self.conv1(x))
        out += shortcut
        gate = torch.relu_(shortcut)
        out = self.relu(out)
        return out * gate


class ChangesTheMode(Block):
    def flipped(self, x):
        self.bn1.train(not self.bn1.training)
        return x

    def forward(self, x):
        out = self.bn1(self.conv1(x))
        out += self.flipped(x)
        return out


class FollowsAFlagThatAChildSets(Block):
    def noted(self, x):
        self.flag = bool(x.sum() > 0) != self.flag
        return x

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(self.noted(x))))
        return out + x if self.flag else out


class EndsWithoutGradients(Block):
    def unseen(self, x):
        with torch.no_grad():
            return self.bn1(x)

    def forward(self, x):
        return self.conv2(self.relu(self.unseen(self.conv1(x))))


class KeepsAClosure(Block):
    def forward(self, x):
        def latest():
            return out

        out = self.bn1(x)
        out = self.relu(out)
        return latest()


class CallsItsBase(Block):
    __gain = 2

    def forward(self, x: "Unknown"):  # noqa: F821
        return self.relu(self.bn1(super().forward(x))) * self.__gain


class ForgetsANorm(Block):
    def forward(self, x):
        _ = self.bn1(x)
        return self.conv1(x)


class CarriesAValueThroughALoop(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        for _ in range(2):
            x = x + F.relu(out)
        return x


class Recovers(Block):
    def forward(self, x):
        out = self.bn1(self.conv1(x))
        try:
            out = out + x[:, :3]
        except RuntimeError:
            out = self.relu(out)
        return out


class ReadsItsLocals(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(WIDTH)

    def forward(self, x):
        out = self.norm(x)
        return locals()["out"]


def negated(forward):
    return lambda *arguments: -forward(*arguments)


class Decorated(Block):
    forward = negated(Block.forward)


TRICKY = [
    AddsToAnAlias,
    AliasesItsNorm,
    StoresAFeature,
    StopsTheGradient,
    SwitchesTheGradient,
    DependsOnTheMode,
    DependsOnAFlag,
    DrawsALot,
    ShortcutChangesTheInput,
    NormalisesItsArgument,
    CallsOneNormTwice,
    SharesANormWithTorch,
    ReadsTheStatistics,
    Broadcasts,
    ScalesTheAddend,
    DiscardsTheRelusResult,
    Decorated,
    ChangesTheResidual,
    ChangesTheMode,
    FollowsAFlagThatAChildSets,
    EndsWithoutGradients,
    KeepsAClosure,
    CallsItsBase,
    ForgetsANorm,
    CarriesAValueThroughALoop,
    Recovers,
    ReadsItsLocals,
]
