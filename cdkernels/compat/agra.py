"""AGRA under its authors' names, arguments and behaviour, their scalar cluster update included.

Where their code fails or gives NaN, this gives the result that docs/migrating.md describes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import cdkernels
from cdkernels.models.agra import WIDTH, AgraNetwork
from cdkernels.nn.adversarial import random_product

calc_coeff = cdkernels.reversal_strength


class GraphConvolution(cdkernels.GraphConvolution):
    """`cdkernels.GraphConvolution`. Like the authors', it has a bias whatever `bias` says.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.GraphConvolution(16, 8)(torch.randn(4, 6, 16), torch.eye(6)).shape
        torch.Size([4, 6, 8])
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features)  # theirs has a bias whatever the argument


def _alias(name: str) -> Any:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


class GCNwithIntraAndInterMatrix(cdkernels.GraphStack):
    """`cdkernels.GraphStack`, with its `links` and switches under the authors' names.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.GCNwithIntraAndInterMatrix(64, 128, 64)(torch.randn(4, 12, 64)).shape
        torch.Size([4, 12, 64])
    """

    useIntraGCN, useInterGCN = _alias("intra"), _alias("inter")

    def __init__(
        self,
        dim_in: int,
        dim_hid: int,
        dim_out: int,
        Link1: float = 0.8,
        Link2: float = 0.5,
        Link3: float = 0.9,
        Link4: float = 0.4,
        Link5: float = 0.25,
        useIntraGCN: bool = True,
        useInterGCN: bool = True,
        useRandomMatrix: bool = False,
        useAllOneMatrix: bool = False,
    ) -> None:
        super().__init__(
            dim_in,
            dim_hid,
            dim_out,
            intra=useIntraGCN,
            inter=useInterGCN,
            adjacency="random" if useRandomMatrix else "ones" if useAllOneMatrix else "links",
            links=(Link1, Link2, Link3, Link4, Link5),
        )


class _AuthorsBank(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            raise AssertionError("a bank is updated only in training mode")
        return super().forward(input)

    def getSample(self, input: Tensor) -> Tensor:
        return self.sample(input)  # type: ignore[operator]


class CountMeanOfFeature(_AuthorsBank, cdkernels.MeanBank):
    """`cdkernels.MeanBank`. `getSample` is its `sample`.

    Raises:
        AssertionError: It is called in eval mode.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> bank = agra.CountMeanOfFeature(4)
        >>> bank.getSample(bank(torch.randn(8, 4))).shape
        torch.Size([8, 4])
    """


class CountMeanAndCovOfFeature(_AuthorsBank, cdkernels.GaussianBank):
    """`cdkernels.GaussianBank`. `getSample` is its `sample`.

    Raises:
        AssertionError: It is called in eval mode.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> bank = agra.CountMeanAndCovOfFeature(4)
        >>> bank.getSample(bank(torch.randn(8, 4))).shape
        torch.Size([8, 4])
    """


class CountMeanOfFeatureInCluster(_AuthorsBank, cdkernels.ClusterBank):
    """`cdkernels.ClusterBank` with the scalar update. `getSample` is its `sample`.

    Raises:
        AssertionError: It is called in eval mode.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> bank = agra.CountMeanOfFeatureInCluster(4)
        >>> bank.getSample(bank(torch.randn(8, 4))).shape
        torch.Size([8, 4])
    """

    def __init__(self, *args: Any, scalar_update: bool = True, **options: Any) -> None:
        super().__init__(*args, scalar_update=scalar_update, **options)

    def findClusterIndex(self, input: Tensor) -> Tensor:
        return self.assign(input.reshape(1, -1))[0]


def _group(module: nn.Module, rate: int) -> dict[str, Any]:
    return {"params": module.parameters(), "lr_mult": rate, "decay_mult": 2}


class AdversarialNetwork(cdkernels.DomainDiscriminator):
    """`cdkernels.DomainDiscriminator`, with the authors' `get_parameters` and `output_num`.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.AdversarialNetwork(16, 32)(torch.randn(8, 16)).shape
        torch.Size([8, 1])
    """

    def output_num(self) -> int:
        return 1

    def get_parameters(self) -> list[dict[str, Any]]:
        return [_group(self, 1)]


class RandomLayer(nn.Module):
    """`cdkernels.RandomProjection`, with its matrices in a plain list outside the state dict.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.RandomLayer([16, 7], 32)([torch.randn(8, 16), torch.rand(8, 7)]).shape
        torch.Size([8, 32])
    """

    def __init__(self, input_dim_list: Sequence[int] = (), output_dim: int = 1024) -> None:
        super().__init__()
        self.input_num, self.output_dim = len(input_dim_list), output_dim
        self.random_matrix = [torch.randn(width, output_dim) for width in input_dim_list]

    def forward(self, input_list: Sequence[Tensor]) -> Tensor:
        self.random_matrix = [matrix.to(input_list[0].device) for matrix in self.random_matrix]
        return random_product(input_list, self.random_matrix)


def Entropy(input_: Tensor) -> Tensor:
    """`cdkernels.prediction_entropy`, from probabilities [N, classes] to [N].

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.Entropy(torch.tensor([[0.5, 0.5]]))
        tensor([0.6931])
    """
    return cdkernels.prediction_entropy(input_)


def DANN(features: Tensor, ad_net: nn.Module) -> Tensor:
    """`cdkernels.dann_loss`, of [source; target] features [N, D].

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.DANN(torch.zeros(8, 1), torch.nn.Sigmoid())
        tensor(0.6931)
    """
    return cdkernels.dann_loss(features, ad_net)


def CDAN(
    input_list: Sequence[Tensor],
    ad_net: nn.Module,
    entropy: Tensor | None = None,
    coeff: float | None = None,
    random_layer: nn.Module | None = None,
) -> Tensor:
    """`cdkernels.cdan_loss`, with `input_list` as [features, probabilities].

    Raises:
        ValueError: `entropy` is given without `coeff`, the strength of its reversed gradient.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> inputs = [torch.randn(8, 16), torch.rand(8, 7)]
        >>> agra.CDAN(inputs, agra.AdversarialNetwork(7 * 16, 32)).shape
        torch.Size([])
    """
    if entropy is not None and coeff is None:
        raise ValueError("CDAN with an entropy needs coeff, the strength of its reversed gradient")
    features, probabilities = input_list
    return cdkernels.cdan_loss(
        features,
        probabilities,
        ad_net,
        entropy=entropy,
        entropy_strength=coeff or 0.0,
        projection=random_layer,
    )


def HAFN(features: Tensor, weight_L2norm: float, radius: float) -> Tensor:
    """`cdkernels.hafn_loss`, of features [N, D].

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.HAFN(torch.tensor([[3.0, 4.0]]), 1.0, 7.0)
        tensor(4.)
    """
    return cdkernels.hafn_loss(features, weight_L2norm, radius)


def SAFN(features: Tensor, weight_L2norm: float, deltaRadius: float) -> Tensor:
    """`cdkernels.safn_loss`, of features [N, D].

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> agra.SAFN(torch.randn(8, 16), 0.05, 1.0)
        tensor(0.0500)
    """
    return cdkernels.safn_loss(features, weight_L2norm, deltaRadius)


class _AuthorsNetwork(AgraNetwork):
    def classify(self, imgs: Tensor, locations: Tensor) -> Any:
        return super().forward(imgs, locations, "source")

    def transfer(self, imgs: Tensor, locations: Tensor, domain: str = "Target") -> Any:
        if domain not in ("Source", "Target"):
            raise ValueError(f"domain: expected 'Source' or 'Target', got {domain!r}")
        return super().forward(
            imgs, locations, "both" if self.training and self.local else domain.lower()
        )

    def forward(  # type: ignore[override]
        self, imgs: Tensor, locations: Tensor, flag: bool = True, domain: str = "Target"
    ) -> Any:
        return self.classify(imgs, locations) if flag else self.transfer(imgs, locations, domain)

    def crop_featureMap(self, featureMap: Tensor, locations: Tensor) -> Tensor:
        return self.local_features(featureMap, locations)

    def output_num(self) -> int:
        return self.width

    def get_parameters(self) -> list[dict[str, Any]]:
        return [_group(*group) for group in self.rate_groups()]


class _LocalNetwork(_AuthorsNetwork):
    def __init__(
        self,
        arch: str,
        useIntraGCN: bool = True,
        useInterGCN: bool = True,
        useRandomMatrix: bool = False,
        useAllOneMatrix: bool = False,
        useCov: bool = False,
        useCluster: bool = False,
        *,
        class_num: int = 7,
    ) -> None:
        super().__init__(arch, class_num)
        self.GCN = GCNwithIntraAndInterMatrix(
            64, 128, 64,
            useIntraGCN=useIntraGCN, useInterGCN=useInterGCN,
            useRandomMatrix=useRandomMatrix, useAllOneMatrix=useAllOneMatrix,
        )  # fmt: skip
        plain = CountMeanAndCovOfFeature if useCov else CountMeanOfFeature
        self.SourceMean, self.TargetMean = (
            CountMeanOfFeatureInCluster(WIDTH, class_num) if useCluster else plain(WIDTH)
            for _ in "st"
        )
        cdkernels.fuse(self)


def _ir(numOfLayer: int) -> str:
    if numOfLayer not in (18, 50, 100, 152):
        raise ValueError(f"numOfLayer: expected 18, 50, 100 or 152, got {numOfLayer}")
    return f"ir{numOfLayer}"


class Backbone(_LocalNetwork):
    """AGRA's network on an IR-ResNet of 18, 50, 100 or 152 layers; also named `IR`.

    Called with faces [B, 3, 112, 112] and landmark cells [B, 5, 2], it returns (feature, pred, loc_pred).
    The flags are useIntraGCN, useInterGCN, useRandomMatrix, useAllOneMatrix, useCov and useCluster.

    Example:
        >>> from cdkernels.compat import agra
        >>> agra.Backbone(18).output_num()
        384
    """

    def __init__(self, numOfLayer: int, *flags: bool, **named: Any) -> None:
        super().__init__(_ir(numOfLayer), *flags, **named)


class Backbone_MobileNetV2(_LocalNetwork):
    """AGRA's network on its MobileNetV2; also named `MobileNetV2`.

    Called with faces [B, 3, 112, 112] and landmark cells [B, 5, 2], it returns (feature, pred, loc_pred).
    The flags are useIntraGCN, useInterGCN, useRandomMatrix, useAllOneMatrix, useCov and useCluster.

    Example:
        >>> from cdkernels.compat import agra
        >>> agra.Backbone_MobileNetV2().output_num()
        384
    """

    def __init__(self, *flags: bool, **named: Any) -> None:
        super().__init__("mobilenet", *flags, **named)


class Backbone_VGG(_LocalNetwork):
    """AGRA's network on its VGG; also named `VGG`.

    Called with faces [B, 3, 112, 112] and landmark cells [B, 5, 2], it returns (feature, pred, loc_pred).
    The flags are useIntraGCN, useInterGCN, useRandomMatrix, useAllOneMatrix, useCov and useCluster.

    Example:
        >>> from cdkernels.compat import agra
        >>> agra.Backbone_VGG().output_num()
        384
    """

    def __init__(self, *flags: bool, **named: Any) -> None:
        super().__init__("vgg", *flags, **named)


IR, MobileNetV2, VGG = Backbone, Backbone_MobileNetV2, Backbone_VGG


def IR_onlyGlobal(numOfLayer: int, *, class_num: int = 7) -> nn.Module:
    """`Backbone` without landmarks, banks or graph. Its loc_pred is None.

    Example:
        >>> from cdkernels.compat import agra
        >>> agra.IR_onlyGlobal(18).output_num()
        64
    """
    return cdkernels.fuse(_AuthorsNetwork(_ir(numOfLayer), class_num, local=False))


def MobileNetV2_onlyGlobal(*, class_num: int = 7) -> nn.Module:
    """`Backbone_MobileNetV2` without landmarks, banks or graph. Its loc_pred is None.

    Example:
        >>> from cdkernels.compat import agra
        >>> agra.MobileNetV2_onlyGlobal().output_num()
        64
    """
    return cdkernels.fuse(_AuthorsNetwork("mobilenet", class_num, local=False))


def VGG_onlyGlobal(*, class_num: int = 7) -> nn.Module:
    """`Backbone_VGG` without landmarks, banks or graph. Its loc_pred is None.

    Example:
        >>> from cdkernels.compat import agra
        >>> agra.VGG_onlyGlobal().output_num()
        64
    """
    return cdkernels.fuse(_AuthorsNetwork("vgg", class_num, local=False))


@torch.no_grad()
def Initialize_Mean(args: Any, model: Any, useClassify: bool = True) -> None:
    """Sets both banks, of whichever kind, from the model's output on each training set.

    The authors build loaders from fixed paths. Here `args` carries them, as `source_loader` and
    `target_loader`, which give (images, landmarks, labels).

    Raises:
        ValueError: `args` lacks a loader.

    Example:
        >>> import torch
        >>> from cdkernels.compat import agra
        >>> from argparse import Namespace
        >>> batches = [(torch.randn(2, 3, 32, 32), torch.full((2, 5, 2), 4), None)]
        >>> args = Namespace(source_loader=batches, target_loader=batches)
        >>> agra.Initialize_Mean(args, agra.MobileNetV2())
    """
    if not (hasattr(args, "source_loader") and hasattr(args, "target_loader")):
        raise ValueError("args: expected the training loaders as source_loader and target_loader")
    network = getattr(model.eval(), "module", model)
    device = network.fc.weight.device
    for domain in ("Source", "Target"):
        loader: Iterable[Any] = getattr(args, f"{domain.lower()}_loader")
        outputs = [
            model(x.to(device), marks.to(device), useClassify, domain)[0] for x, marks, _ in loader
        ]
        bank, seed = getattr(network, f"{domain}Mean"), getattr(args, "seed", 0)
        cdkernels.initialize_bank(
            bank, torch.cat(outputs), seed=seed, recurrence_batch=len(outputs[0])
        )


Initialize_Mean_Cov = Initialize_Mean_Cluster = Initialize_Mean


def RGB_loader(path: Any) -> Any:
    """Opens a path or a file object as an RGB picture.

    Example:
        >>> from cdkernels.compat import agra
        >>> import io
        >>> agra.RGB_loader(io.BytesIO(b"P5 1 1 255 x")).mode
        'RGB'
    """
    from PIL import Image

    with Image.open(path) as image:
        return image.convert("RGB")


class MyDataset(torch.utils.data.Dataset):
    """Faces cropped to their boxes, as (transformed face, landmark cells of a 28 x 28 map, label).

    `flag` is "train", which zooms and mirrors at random, or "test".

    Example:
        >>> from cdkernels.compat import agra
        >>> from PIL import Image
        >>> photograph, box, points = Image.new("RGB", (64, 64)), (8, 8, 56, 56), [(32, 32)] * 5
        >>> faces = agra.MyDataset([photograph], [3], [box], [points], "test", loader=lambda x: x)
        >>> faces[0][0].size
        (56, 56)
    """

    def __init__(
        self,
        imgs: Sequence[Any],
        labels: Sequence[Any],
        bboxs: Sequence[Any],
        landmarks: Sequence[Any],
        flag: str,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[Any], Any] = RGB_loader,
    ) -> None:
        if flag not in ("train", "test"):
            raise ValueError(f"flag: expected 'train' or 'test', got {flag!r}")
        self.imgs, self.labels, self.bboxs, self.landmarks = imgs, labels, bboxs, landmarks
        self.flag, self.loader = flag, loader
        self.transform, self.target_transform = transform, target_transform

    def __len__(self) -> int:
        return len(self.imgs)

    def __getitem__(self, index: int) -> tuple[Any, Any, Any]:
        from cdkernels.data.faces.geometry import crop_face, landmark_cells

        picture, label = self.loader(self.imgs[index]), self.labels[index]
        face, points = crop_face(
            picture, self.bboxs[index], self.landmarks[index], self.flag == "train"
        )
        return (
            self.transform(face) if self.transform else face,
            landmark_cells(points, face.size, 28),
            self.target_transform(label) if self.target_transform else label,
        )
