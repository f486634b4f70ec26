"""One small block for each pattern of real models. Each docstring names where it is found."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

C = 16
MAP, TOKENS = (4, C, 8, 6), (4, 10, C)
RECOMPUTE = False


def conv(size=3, inputs=C, outputs=C, groups=1):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)


def norm(channels=C):
    return nn.BatchNorm2d(channels)


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Gate(Parts):
    def __init__(self):
        super().__init__(score=nn.Conv2d(C, C, 1))

    def forward(self, x):
        return x * self.score(x.mean((2, 3), keepdim=True)).sigmoid()


class Wrapped(Parts):
    """A convolution and its norm, in a module of their own."""

    def __init__(self):
        super().__init__(conv=conv(1), norm=norm(), act=nn.Identity())

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class Halves(Parts):
    def __init__(self):
        half = C // 2
        super().__init__(each=nn.InstanceNorm2d(half, affine=True), batch=norm(half), width=half)

    def forward(self, x):
        halves = torch.split(x, self.width, 1)
        return torch.cat((self.each(halves[0].contiguous()), self.batch(halves[1].contiguous())), 1)


class FixedAffine(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(C) + 0.5)

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


# Other activations


class Activated(nn.Sequential):
    """ReLU6: MobileNetV2. Hardswish: V3. SiLU: EfficientNet. PReLU: iresnet, IR-50."""

    def __init__(self, activation):
        super().__init__(conv(), norm(), activation)


class NormHoldsActivation(Parts):
    """timm's BatchNormAct2d with SiLU, ReLU6 or hardswish. It needs timm, whose class fuse looks for."""

    def __init__(self):
        from timm.layers import BatchNormAct2d

        super().__init__(conv=conv(), norm=BatchNormAct2d(C, act_layer=nn.SiLU))

    def forward(self, x):
        return self.norm(self.conv(x))


class NormBeforeConv(Parts):
    """iresnet, IR-50: a bare norm opens the block, and the convolution saves its output."""

    def __init__(self):
        super().__init__(norm=norm(), conv=conv())

    def forward(self, x):
        return self.conv(self.norm(x)) + x


class LinearBottleneck(Parts):
    """MobileNets, EfficientNet: a block with no shortcut ends in a bare norm, which the next one saves."""

    def __init__(self):
        super().__init__(project=nn.Sequential(conv(1), norm()), expand=conv(1))

    def forward(self, x):
        return self.expand(self.project(x))


# The norm and its add or ReLU are in different modules


class NormEndsChild(Parts):
    """OSNet's last 1 x 1 and shortcut, Hugging Face's ResNet, timm's RegNet."""

    def __init__(self):
        super().__init__(branch=Wrapped(), shortcut=Wrapped())

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


class NormEndsChildInSequence(Parts):
    """Hugging Face's ResNet: that child is itself the last of a Sequential."""

    def __init__(self):
        super().__init__(branch=nn.Sequential(conv(), Wrapped()), act=nn.ReLU())

    def forward(self, x):
        y = self.branch(x)
        y += x
        return self.act(y)


class HalfInstanceNorm(Parts):
    """IBN-a, in IBN-Net, fast-reid and Cluster Contrast."""

    def __init__(self):
        super().__init__(conv=conv(1), norm=Halves(), act=nn.ReLU(inplace=True))

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


# Something stands between the norm and the add or ReLU


class InstanceNormAfterAdd(Parts):
    """IBN-b, OSNet-IBN."""

    def __init__(self):
        super().__init__(conv=conv(), norm=norm(), each=nn.InstanceNorm2d(C, affine=True))

    def forward(self, x):
        return F.relu(self.each(self.norm(self.conv(x)) + x))


class InstanceNormBeforeAdd(Parts):
    """OSNet-AIN: an instance norm takes the batch norm's place."""

    def __init__(self):
        super().__init__(conv=conv(), each=nn.InstanceNorm2d(C, affine=True))

    def forward(self, x):
        return F.relu(self.each(self.conv(x)) + x)


class GatedTail(Parts):
    """SE-ResNet, IR-SE."""

    def __init__(self):
        super().__init__(conv=conv(), norm=norm(), gate=Gate())

    def forward(self, x):
        return F.relu(self.gate(self.norm(self.conv(x))) + x)


class DroppedTail(Parts):
    """EfficientNet: stochastic depth on the branch."""

    def __init__(self):
        from torchvision.ops import StochasticDepth

        super().__init__(branch=nn.Sequential(conv(), norm()), drop=StochasticDepth(0.2, "row"))

    def forward(self, x):
        y = self.drop(self.branch(x))
        y += x
        return y


class ExchangeOfScales(Parts):
    """HRNet: sums of norms, some upsampled, in a loop over a ModuleList."""

    def __init__(self):
        coarse = nn.Sequential(nn.AvgPool2d(2), conv(1), norm(), nn.Upsample(scale_factor=2))
        super().__init__(paths=nn.ModuleList([nn.Sequential(conv(), norm()), coarse]))

    def forward(self, x):
        total = x
        for index in range(len(self.paths)):
            total = total + self.paths[index](x)
        return F.relu(total)


# Control flow


class Plain(Parts):
    def __init__(self, **parts):
        super().__init__(conv=conv(), norm=norm(), act=nn.ReLU(inplace=True), **parts)

    def block(self, x):
        return self.act(self.norm(self.conv(x)) + x)


class GlobalFlag(Plain):
    """insightface's iresnet: a module-level flag chooses checkpointing."""

    def forward(self, x):
        if self.training and RECOMPUTE:
            return checkpoint(self.block, x, use_reentrant=False)
        return self.block(x)


class WithAutocast(Plain):
    """insightface's iresnet: the stem is inside `with`."""

    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return self.block(x)


class LoopAfterStem(Plain):
    """fast-reid's ResNet: a loop and a store to self follow the stem."""

    def __init__(self):
        super().__init__(stages=nn.ModuleList([conv(1), conv(1)]), marks=[])

    def forward(self, x):
        x = self.act(self.norm(self.conv(x)))
        if len(self.marks) == 0:
            self.marks = [-1]
        for index in range(len(self.stages)):
            x = self.stages[index](x)
        return x


class NestedFunction(Plain):
    """CLIP's ModifiedResNet: an inner function loops over pairs of layers."""

    def forward(self, x):
        def opening(y):
            for first, second in [(self.conv, self.norm)]:
                y = self.act(second(first(y)))
            return y

        return opening(x)


class StarredShape(Plain):
    """fast-reid's non-local block: `view(n, c, *size)`."""

    def forward(self, x):
        y = x.flatten(2).view(x.size(0), x.size(1), *x.size()[2:])
        return self.norm(self.conv(y)) + x


class ListOrTensor(Plain):
    """DenseNet, torchvision's and timm's: `isinstance` on the argument decides a branch."""

    def forward(self, x):
        maps = [x] if isinstance(x, torch.Tensor) else x
        return self.conv(self.act(self.norm(torch.cat(maps, 1))))


class GrowingConcatenation(Parts):
    """DenseNet: every layer's norm saves its own copy of all earlier maps."""

    def __init__(self):
        layers = [nn.Sequential(norm(C * n), nn.ReLU(), conv(1, C * n)) for n in (1, 2, 3)]
        super().__init__(layers=nn.ModuleList(layers))

    def forward(self, x):
        maps = [x]
        for layer in self.layers:
            maps.append(layer(torch.cat(maps, 1)))
        return torch.cat(maps, 1)


class BuiltinSum(Plain):
    """ResNeSt's split attention: Python's `sum` over the halves of a map."""

    def forward(self, x):
        return sum(self.act(self.norm(self.conv(x))).chunk(2, 1))


# Other norms


class FrozenNorm(nn.Sequential):
    """fast-reid's FrozenBN, torchvision's FrozenBatchNorm2d."""

    def __init__(self):
        super().__init__(conv(), FixedAffine(), nn.ReLU())


class SynchronizedNorm(nn.Sequential):
    """fast-reid's syncBN."""

    def __init__(self):
        super().__init__(conv(), nn.SyncBatchNorm(C), nn.ReLU())


class TokenMixer(Parts):
    """ViT, TransReID, ConvNeXt: layer norm, GELU and an add."""

    def __init__(self):
        super().__init__(norm=nn.LayerNorm(C), up=nn.Linear(C, 4 * C), down=nn.Linear(4 * C, C))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


PATTERNS = {
    "relu6": (lambda: Activated(nn.ReLU6(inplace=True)), MAP),
    "hardswish": (lambda: Activated(nn.Hardswish(inplace=True)), MAP),
    "silu": (lambda: Activated(nn.SiLU(inplace=True)), MAP),
    "prelu": (lambda: Activated(nn.PReLU(C)), MAP),
    "timm_norm_with_silu": (NormHoldsActivation, MAP),
    "norm_before_conv": (NormBeforeConv, MAP),
    "linear_bottleneck": (LinearBottleneck, MAP),
    "norm_ends_child": (NormEndsChild, MAP),
    "norm_ends_child_in_sequence": (NormEndsChildInSequence, MAP),
    "half_instance_norm": (HalfInstanceNorm, MAP),
    "instance_norm_after_add": (InstanceNormAfterAdd, MAP),
    "instance_norm_before_add": (InstanceNormBeforeAdd, MAP),
    "gated_tail": (GatedTail, MAP),
    "dropped_tail": (DroppedTail, MAP),
    "exchange_of_scales": (ExchangeOfScales, MAP),
    "global_flag": (GlobalFlag, MAP),
    "with_autocast": (WithAutocast, MAP),
    "loop_after_stem": (LoopAfterStem, MAP),
    "nested_function": (NestedFunction, MAP),
    "starred_shape": (StarredShape, MAP),
    "list_or_tensor": (ListOrTensor, MAP),
    "growing_concatenation": (GrowingConcatenation, MAP),
    "builtin_sum": (BuiltinSum, MAP),
    "frozen_norm": (FrozenNorm, MAP),
    "synchronized_norm": (SynchronizedNorm, MAP),
    "token_mixer": (TokenMixer, TOKENS),
}
