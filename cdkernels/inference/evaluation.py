"""Scores a model: mAP and CMC for retrieval, accuracy and recall for classification."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import precision_recall_fscore_support
from torch import Tensor, nn

from cdkernels import _distributed
from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.faces.classes import has_classes_of, relabelled
from cdkernels.data.image_set import Domain, ImageSet, spread_rows
from cdkernels.data.loading.loader import ImageLoader, LoaderOptions
from cdkernels.data.summary import has_match, why_unscorable, without_junk
from cdkernels.inference.extraction import extract
from cdkernels.inference.model import LoadedModel
from cdkernels.models.dgd import DgdNetwork
from cdkernels.plots.figures import plot_confusion, try_drawing
from cdkernels.plots.sheets import Cell, draw_sheet
from cdkernels.retrieval.ranking import retrieval_scores
from cdkernels.retrieval.single_shot import single_shot_cmc

Scores = dict[str, Any]


class NoMatchError(InputError):
    """No query has anything to find."""


def _own_split(domain: Domain) -> str:
    """The split to score, where a set has no queries."""
    split = next((name for name in (domain.test_name, "gallery") if name in domain.splits), "train")
    if split == "train":
        say(
            f"{domain.path} has no test split, so all its {len(domain.split(split))} images are scored"
        )
    return split


def _first_output(network: nn.Module, images: Tensor) -> Tensor:
    return outputs[0] if isinstance(outputs := network(images), tuple) else outputs


def _at_ranks(name: str, cmc: np.ndarray, *ranks: int) -> dict[str, float]:
    return {f"{name}{rank}": float(cmc[min(rank, len(cmc)) - 1]) for rank in ranks}


def _with_a_camera_for_each_picture(query: ImageSet, gallery: ImageSet) -> list[ImageSet]:
    """A query then leaves out only itself and its copies."""
    of_query = query.subject_digests()
    digests = of_query + (of_query if gallery is query else gallery.subject_digests())
    cameras = np.unique(digests, return_inverse=True)[1]
    return [
        replace(query, cameras=cameras[: len(query)]),
        replace(gallery, cameras=cameras[len(query) :]),
    ]


class RetrievalTest:
    """A domain's queries and gallery. Without queries, each image is one against all the others."""

    def __init__(self, domain: Domain, options: LoaderOptions) -> None:
        if "query" in domain.splits:
            parts = [domain.split(name, labelled=True) for name in ("query", "gallery")]
            if reason := why_unscorable(domain):
                raise InputError(f"{domain.path} {reason}")
        else:
            parts = [domain.split(_own_split(domain), labelled=True)]
        loaders = [ImageLoader(without_junk(part), options, augment=False) for part in parts]
        self.query, self.gallery = loaders[0], loaders[-1]
        self.knows_cameras = self.query.images.cameras is not None
        sides = [self.query.images, self.gallery.images]
        if self.query is self.gallery and has_match(*sides).mean() < 0.5:
            self.knows_cameras = False
        if not self.knows_cameras:
            sides = _with_a_camera_for_each_picture(*sides)
        self.cameras = np.asarray(sides[0].cameras), np.asarray(sides[1].cameras)
        if not (matched := has_match(*sides)).any():
            raise NoMatchError(f"{domain.path}: no test identity has two different images to match")
        if len(np.unique(self.gallery.ids)) == 1:
            raise NoMatchError(
                f"{domain.path}: has one test identity, so every match would be right"
            )
        if self.query is self.gallery:
            where = "from another camera" if self.knows_cameras else "among the others"
            say(
                f"{domain.path}: the queries are the {matched.sum()} images that have a match {where}"
            )

    def features(
        self, network: nn.Module, call: Callable[..., Tensor] = _first_output, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """`call` and `options` are those of `extract`."""
        query = extract(self.query, network, call, **options)
        if self.gallery is self.query:
            return query, query
        return query, extract(self.gallery, network, call, **options)

    def score(
        self, query: Tensor, gallery: Tensor, rerank: bool | str = False, single_shot: bool = False
    ) -> dict[str, float]:
        """mAP, CMC and mINP over the whole gallery, and on request DGD's single-shot CMC."""
        ids, is_shown = (self.query.ids, self.gallery.ids), sys.stderr.isatty()
        cmc, mean_ap, mean_inp = retrieval_scores(
            query, gallery, ids, self.cameras, 10, rerank, is_shown, _distributed.group()
        )
        scores = {"mAP": mean_ap, **_at_ranks("rank", cmc, 1, 5, 10), "mINP": mean_inp}
        if single_shot and self.query is not self.gallery:  # else a query could draw itself
            matched = np.isin(*ids)
            probes, probe_ids = query[torch.from_numpy(matched)], self.query.ids[matched]
            cmc = single_shot_cmc(probes, gallery, probe_ids, self.gallery.ids)
            scores |= _at_ranks("single_shot_rank", cmc, 1, 5, 10, 20)
        return scores

    def plot(self, path: Path, query_features: Tensor, gallery_features: Tensor) -> None:
        """Eight queries beside their ten nearest gallery images, without those that scoring ignores."""
        queries, gallery = self.query.images, self.gallery.images
        rows = spread_rows(len(queries), 8)
        orders = torch.cdist(query_features[rows], gallery_features).argsort(1).cpu().numpy()
        lines = []
        for row, order in zip(rows, orders, strict=True):
            same = self.gallery.ids == self.query.ids[row]
            order = order[~(same & (self.cameras[1] == self.cameras[0][row]))[order]]
            nearest = [
                Cell(gallery.subject(k), "royalblue" if same[k] else "orange") for k in order[:10]
            ]
            lines.append([Cell(queries.subject(row), "black"), *nearest])
        title = "Query, then its nearest gallery images (blue: same identity; orange: another)"
        draw_sheet(path, title, lines)


def class_scores(
    truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str], as_agra: bool = True
) -> dict[str, Any]:
    """Precision, recall and F1 are means over the classes that are present or predicted, with 0 / 0 as 0.

    AGRA's authors count every class. Balanced accuracy is the mean recall of those that are present.
    """
    precision, recall, f1, support = precision_recall_fscore_support(
        truth, predicted, labels=range(len(classes)), zero_division=0
    )
    means = {"precision": precision, "recall": recall, "f1": f1}
    counted = np.isin(np.arange(len(classes)), [truth, predicted]) | as_agra
    return {
        "accuracy": float((truth == predicted).mean()),
        **{name: float(values[counted].mean()) for name, values in means.items()},
        "balanced_accuracy": float(recall[support > 0].mean()),
        "class_recall": {
            name: float(r) for name, r, n in zip(classes, recall, support, strict=True) if n
        },
    }


def _evaluate_classifier(model: LoadedModel, data: Domain, plot: Path | None) -> Scores:
    """Scores the test split, or every image of a set that has no splits."""
    classes = model.classes
    assert classes is not None
    trained_on = model.settings.get("source") or model.settings.get("data", "")
    images = relabelled(data, _own_split(data), classes, trained_on)
    model.remark_on(data.path, [images])
    outcome = np.asarray(images.ids), model.apply(images, "logits").argmax(1).numpy(), classes
    if plot:
        try_drawing(plot, plot_confusion, *outcome)
    return class_scores(*outcome, as_agra=model.takes_landmarks)


def evaluate(model: LoadedModel, data: Domain, rerank: bool | str, plot: Path | None) -> Scores:
    # Labels other than a classifier's own are identities, which its features can retrieve too.
    classes = None if "query" in data.splits else model.classes
    if model.takes_landmarks or (classes is not None and has_classes_of(data, classes)):
        if rerank:
            raise InputError(
                "`rerank` is for re-identification models, and this one is a classifier"
            )
        return _evaluate_classifier(model, data, plot)
    if classes is not None:
        say(f"{data.path} has none of the model's classes, so its labels are scored as identities")
    test = RetrievalTest(data, model.loading)
    if rerank == "camera" and not test.knows_cameras:
        raise InputError(f"re-ranking by camera needs each image's camera; {data.path} gives none")
    features = test.features(model.frozen(), dtype=model.dtype)
    if plot:
        try_drawing(plot, test.plot, *features)
    return test.score(*features, rerank, single_shot=isinstance(model.network, DgdNetwork))
