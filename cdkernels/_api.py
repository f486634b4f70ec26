"""Training and trained models, from Python. The training stack is imported when it is first used."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from cdkernels._errors import InputError

if TYPE_CHECKING:
    from cdkernels.trainers.deployed import Deployed

PathLike = str | os.PathLike[str]


class Model:
    """A trained network for one domain, with its preprocessing. `load` makes one.

    Wherever a method takes images, they are a path as on the command line (an image, a folder or
    a data set), or a list of paths or of PIL images.

    Example:
        >>> model = cdkernels.load("run")
        >>> names, features = model.embed("crops/")
    """

    def __init__(self, deployed: "Deployed") -> None:
        self._deployed = deployed

    @property
    def network(self) -> nn.Module:
        """The module itself, in eval mode. It takes preprocessed images."""
        return self._deployed.network

    def embed(self, images: Any, *, split: str | None = None) -> tuple[list[str], np.ndarray]:
        """Each image's name, and the features as float32 [images, D].

        `split` picks one part of a data set, such as "gallery".

        Example:
            >>> names, features = model.embed(["a.jpg", "b.jpg"])
        """
        from cdkernels.trainers.embeddings import apply_to

        embedded = apply_to(self._deployed, images, "features", split)
        return embedded.names, embedded.values

    def predict(
        self, images: Any, *, split: str | None = None
    ) -> tuple[list[str], list[str], np.ndarray]:
        """Each image's name, its likeliest class, and that class's probability.

        Raises:
            InputError: for a re-identification model, which has no classes.

        Example:
            >>> names, classes, probabilities = model.predict("faces/")
        """
        from cdkernels.trainers.embeddings import apply_to

        if (classes := self._deployed.signature.classes) is None:
            raise InputError("this is a re-identification model and has no classes; use embed")
        scored = apply_to(self._deployed, images, "logits", split)
        probabilities, best = torch.from_numpy(scored.values).softmax(1).max(1)
        return scored.names, [classes[index] for index in best.tolist()], probabilities.numpy()

    def evaluate(
        self, data: PathLike, rerank: bool | str = False, *, plot: PathLike | None = None
    ) -> dict[str, Any]:
        """The scores on a data set's test part, as fractions: mAP and CMC, or accuracy and recall.

        `plot` names a picture to draw, of the nearest images or of the confusions.

        Example:
            >>> model.evaluate("market")["mAP"]
        """
        from cdkernels.data import read_domain
        from cdkernels.data.summary import announce

        deployed, picture = self._deployed, None if plot is None else Path(plot)
        return deployed.method.evaluate(
            deployed, announce(read_domain(Path(data))), rerank=rerank, plot=picture
        )

    def search(
        self, queries: Any, gallery: Any, top: int = 10
    ) -> tuple[list[str], list[str], np.ndarray, np.ndarray]:
        """Each query's most similar gallery images, by cosine similarity.

        Either side may also be what `embed` returned or wrote, so that it is embedded once.

        Returns:
            `(query_names, gallery_names, rows, similarities)`. The last two are [queries, top], or
            narrower for a smaller gallery. They are best first, with ties to the lowest row, and
            equal a brute-force search in float64.

        Example:
            >>> gallery = model.embed("crops/")
            >>> _, names, rows, similarities = model.search(["wanted.jpg"], gallery, top=5)
            >>> names[rows[0, 0]]
        """
        from cdkernels.retrieval._inputs import check_counts
        from cdkernels.trainers.embeddings import features_of
        from cdkernels.trainers.search import search

        check_counts(top=top)
        asked, found = (features_of(self._deployed, side) for side in (queries, gallery))
        return asked.names, found.names, *search(self._deployed, asked, found, top)

    def export(self, path: PathLike) -> float:
        """Writes NAME.onnx, NAME.pt2 or a state dict NAME.pt, which run without cdkernels.

        Returns:
            The file's largest error on random input, relative to the largest output.

        Example:
            >>> model.export("model.onnx")
        """
        from cdkernels.trainers.export import export

        return export(self._deployed, Path(path))


def load(
    path: PathLike,
    *,
    device: str | torch.device = "auto",
    domain: str = "target",
    precision: str = "float32",
) -> Model:
    """Opens a run folder, a checkpoint in it, or a checkpoint of a method's authors.

    Args:
        device: "auto" takes a GPU if there is one.
        domain: whose batch norm to use, "target" or "source".
        precision: "bfloat16" or "float16" runs the network in 16 bits. Features stay float32.

    Example:
        >>> cdkernels.load("run").evaluate("market")
    """
    from cdkernels.trainers.deployed import open_model

    return Model(open_model(Path(path), device, domain, precision))


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        folder: the run folder.
        scores: the last epoch's, as `--json` prints them. Empty where there was nothing to score on.
        history: one record per epoch, as in metrics.jsonl.

    Example:
        >>> result = cdkernels.train("idm", source="labelled", target="site", out="run")
        >>> result.scores["mAP"], result.history[-1]["loss"]
    """

    folder: Path
    scores: dict[str, Any]
    history: list[dict[str, Any]]

    def load(self, **options: Any) -> Model:
        """The trained model. The options are those of `cdkernels.load`."""
        return load(self.folder, **options)


def train(
    method: str, *, out: PathLike, recipe: str | None = None, resume: bool = False, **settings: Any
) -> Result:
    """Trains "idm", "dgd", "agra" or "cluster-contrast" into the folder `out`.

    The caller's seeds, device, cuDNN flags and process group are as they were when it returns. If a
    process group exists, all its processes must call this together, and they share the work.

    Args:
        recipe: "small" or "paper". None is "small", or a resumed run's own.
        resume: continue the run in `out`, with its stored settings.
        settings: the flags of `cdkernels train METHOD --help`, with underscores.

    Raises:
        InputError: for a fault in the files or settings.

    Example:
        >>> result = cdkernels.train("idm", source="labelled", target="site", out="run", epochs=2)
        >>> model = result.load()
    """
    from cdkernels.trainers import launch
    from cdkernels.trainers.methods import method_named

    if not isinstance(out, str | os.PathLike) or not isinstance(resume, bool):
        raise InputError(
            f"expected a path as `out` and True or False as `resume`, got {out!r} and {resume!r}"
        )
    given = settings if recipe is None else settings | {"recipe": recipe}
    return Result(Path(out), *launch.train(method_named(method), Path(out), resume, given))
