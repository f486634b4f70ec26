"""Training and trained models, from Python. The training stack is imported when it is first used."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from cdkernels._errors import InputError
from cdkernels._files import picture_path, user_path

if TYPE_CHECKING:
    from cdkernels.inference.model import LoadedModel

PathLike = str | os.PathLike[str]


class Model:
    """A trained network for one domain, with its preprocessing. `load` makes one.

    Wherever a method takes images, they are a path as on the command line (an image, a folder or a data
    set), uint8 RGB pixels as an array or a tensor, [H, W, 3] or [N, H, W, 3], or a list of paths, PIL
    images or such pixels. A model works in its own process alone.

    Example:
        >>> import tempfile, numpy as np, cdkernels
        >>> folder = tempfile.mkdtemp()
        >>> images = np.random.default_rng(0).integers(256, size=(40, 16, 16), dtype=np.uint8)
        >>> np.savez(data := f"{folder}/people.npz", train_images=images, train_pids=np.arange(40) % 4)
        >>> brief = {"pipeline": "jstl", "epochs": 1, "iters": 2, "tensorboard": False}
        >>> result = cdkernels.train("dgd", domain=data, out=f"{folder}/run", **brief)
        >>> model = result.load()
        >>> names, features = model.embed(data)
        >>> features.shape
        (40, 256)
        >>> _, _, rows, similarities = model.search(data, (names, features), top=3)
        >>> rows[:4, 0].tolist()
        [0, 1, 2, 3]
    """

    def __init__(self, loaded: "LoadedModel") -> None:
        self._loaded = loaded

    @property
    def network(self) -> nn.Module:
        """The module itself, in eval mode. It takes preprocessed images."""
        return self._loaded.network

    def embed(self, images: Any, *, split: str | None = None) -> tuple[list[str], np.ndarray]:
        """Computes the features of some images.

        Args:
            images: See `Model`.
            split: One part of a data set, such as "gallery".

        Returns:
            Each image's name, and the features as a float32 array [images, D].
        """
        from cdkernels.inference.embeddings import apply_to

        embedded = apply_to(self._loaded, images, "features", split)
        return embedded.names, embedded.values

    def predict(
        self, images: Any, *, split: str | None = None
    ) -> tuple[list[str], list[str], np.ndarray]:
        """Classifies some images.

        Args:
            images, split: As in `embed`.

        Returns:
            Each image's name, its likeliest class, and that class's probability.

        Raises:
            InputError: This is a re-identification model, which has no classes.
        """
        from cdkernels.inference.embeddings import classify

        scored, classes, probabilities = classify(self._loaded, images, split)
        return scored.names, classes, probabilities

    def evaluate(
        self, data: PathLike, rerank: bool | str = False, *, plot: PathLike | None = None
    ) -> dict[str, Any]:
        """Scores the model on a data set's test part.

        Where a set of identities has no queries, each image is a query against all the others.

        Args:
            data: PATH or LAYOUT:PATH.
            rerank: As in `evaluate_retrieval`: False, True or "camera".
            plot: A picture to draw, of the nearest images or of the confusions.

        Returns:
            Fractions by name: mAP, CMC and mINP, or accuracy and recall.

        Raises:
            InputError: The data has no labelled test part, or no query has a match.
        """
        from cdkernels.data import read_domain
        from cdkernels.data.summary import announce
        from cdkernels.inference.evaluation import evaluate
        from cdkernels.inference.outputs import refuse_overwriting

        picture = None if plot is None else picture_path(plot)
        refuse_overwriting([picture], [self._loaded.path, Path(data)])
        return evaluate(self._loaded, announce(read_domain(Path(data))), rerank, picture)

    def search(
        self, queries: Any, gallery: Any, top: int = 10
    ) -> tuple[list[str], list[str], np.ndarray, np.ndarray]:
        """Finds each query's most similar gallery images, by cosine similarity.

        Args:
            queries, gallery: Images, or what `embed` returned or wrote, so that they are embedded once.
            top: The matches per query.

        Returns:
            `(query_names, gallery_names, rows, similarities)`. The last two are [queries, top], or
            narrower for a smaller gallery. They are best first, with ties to the lowest row, and equal
            a brute-force search in float64.
        """
        from cdkernels.inference.embeddings import features_of
        from cdkernels.retrieval._inputs import check_counts
        from cdkernels.retrieval.knn.search import most_similar

        check_counts(top=top)
        asked, found = (features_of(self._loaded, side) for side in (queries, gallery))
        matches = most_similar(asked.values, found.values, top, self._loaded.loading.device)
        return asked.names, found.names, *matches

    def export(self, path: PathLike) -> float:
        """Writes the model in a form that runs without cdkernels.

        Args:
            path: NAME.onnx, NAME.pt2, or NAME.pt for a state dict.

        Returns:
            The file's largest error on random input, relative to the largest output.

        Raises:
            InputError: That error is above 1e-4, or the file belongs to a run. Nothing is written then.
        """
        from cdkernels.inference.export import export

        return export(self._loaded, user_path(path))


def load(
    path: PathLike,
    *,
    device: str | torch.device = "auto",
    domain: str = "target",
    precision: str = "float32",
    height: int | None = None,
    width: int | None = None,
) -> Model:
    """Opens a trained model. No code from the file is run.

    Args:
        path: A run folder, a checkpoint in it, a checkpoint of a method's authors, or timm/NAME
            for a pretrained model as it is.
        device: "auto" takes a GPU if there is one.
        domain: Whose batch norm to use, "target" or "source".
        precision: "bfloat16" or "float16" runs the network in 16 bits. Features stay float32.
        height, width: The input size of a model that does not store its own. The default is its
            paper's, or timm's.

    Returns:
        A `Model`.

    Raises:
        InputError: The file is missing, damaged or of an unknown network.

    Example:
        >>> import tempfile, numpy as np, cdkernels
        >>> folder = tempfile.mkdtemp()
        >>> images = np.random.default_rng(0).integers(256, size=(40, 16, 16), dtype=np.uint8)
        >>> np.savez(data := f"{folder}/people.npz", train_images=images, train_pids=np.arange(40) % 4)
        >>> brief = {"pipeline": "jstl", "epochs": 1, "iters": 2, "tensorboard": False}
        >>> result = cdkernels.train("dgd", domain=data, out=f"{folder}/run", **brief)
        >>> cdkernels.load(f"{folder}/run").network.training
        False
    """
    from cdkernels.inference.model import open_model

    return Model(open_model(user_path(path), device, domain, precision, height, width))


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        folder: The run folder.
        scores: The last epoch's, as `--json` prints them. Empty where there was nothing to score on.
        history: One record per epoch, as in metrics.jsonl.

    Example:
        >>> import tempfile, numpy as np, cdkernels
        >>> folder = tempfile.mkdtemp()
        >>> images = np.random.default_rng(0).integers(256, size=(40, 16, 16), dtype=np.uint8)
        >>> np.savez(data := f"{folder}/people.npz", train_images=images, train_pids=np.arange(40) % 4)
        >>> brief = {"pipeline": "jstl", "epochs": 1, "iters": 2, "tensorboard": False}
        >>> result = cdkernels.train("dgd", domain=data, out=f"{folder}/run", **brief)
        >>> result.folder.name, result.history[-1]["epoch"]
        ('run', 1)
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
    """Trains a method, with the same result as `cdkernels train`.

    The caller's seeds, device, cuDNN flags and process group are as they were when it returns. If a
    process group exists, all its processes must call this together, and they share the work.

    Args:
        method: "idm", "dgd", "agra", "cluster-contrast" or "supervised".
        out: The run folder.
        recipe: "auto", "small" or "paper". None is "auto", or a resumed run's own.
        resume: Continue the run in `out`, with its stored settings.
        **settings: The flags of `cdkernels train METHOD --help`, with underscores.

    Returns:
        A `Result`.

    Raises:
        InputError: There is a fault in the files or settings, or the run has diverged.

    Example:
        >>> import tempfile, numpy as np, cdkernels
        >>> folder = tempfile.mkdtemp()
        >>> images = np.random.default_rng(0).integers(256, size=(40, 16, 16), dtype=np.uint8)
        >>> np.savez(data := f"{folder}/people.npz", train_images=images, train_pids=np.arange(40) % 4)
        >>> brief = {"pipeline": "jstl", "epochs": 1, "iters": 2, "tensorboard": False}
        >>> result = cdkernels.train("dgd", domain=data, out=f"{folder}/run", **brief)
        >>> len(result.history)
        1
    """
    from cdkernels.trainers import launch
    from cdkernels.trainers.registry import method_named

    if not isinstance(out, str | os.PathLike) or not isinstance(resume, bool):
        raise InputError(
            f"expected a path as `out` and True or False as `resume`, got {out!r} and {resume!r}"
        )
    given = settings if recipe is None else settings | {"recipe": recipe}
    folder = user_path(out)
    return Result(folder, *launch.train(method_named(method), folder, resume, given))
