"""What the re-identification methods share: their stage, their test and their final scores."""

from collections.abc import Sequence

from torch import nn

from cdkernels._console import say
from cdkernels.data.image_set import Domain
from cdkernels.data.summary import why_unscorable
from cdkernels.inference.evaluation import RetrievalTest, Scores
from cdkernels.models.reid import ReidNetwork
from cdkernels.plots.figures import plot_history
from cdkernels.trainers.loop import Run
from cdkernels.trainers.runs.log import Record
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.stage import CapturedTrunk, Stage


def retrieval_test_of(target: Domain, settings: Settings) -> RetrievalTest | None:
    if not target.has_labelled("query", "gallery"):  # any other reason was said when it was read
        say(f"{target.path} has no labelled query and gallery, so it cannot be scored")
    return None if why_unscorable(target) else RetrievalTest(target, settings.loading)


def final_scores(records: list[Record]) -> Scores:
    """The last epoch's. The best is only mentioned, since test labels picked it."""
    if not (scored := [record for record in records if "mAP" in record]):
        return {}
    best = max(scored, key=lambda record: record["mAP"])
    say(f"best epoch, picked with the target's test labels: {best['epoch']}, mAP {best['mAP']:.1%}")
    return {key: scored[-1][key] for key in ("mAP", "rank1", "rank5", "rank10")}


class ReidStage(Stage):
    """A stage that trains a `ReidNetwork` on `images` at each step, and scores it on one test."""

    network: ReidNetwork
    panels: Sequence[tuple[str, Sequence[str]]]  # of history.png: titles and their logged values

    def __init__(self, run: Run, network: ReidNetwork, test: RetrievalTest | None, images: int):
        self.run, self.network, self._test, self._images = run, network, test, images

    def trunk(self) -> CapturedTrunk:
        segments = [getattr(self.network, name) for name in self.network.stage_names]
        return CapturedTrunk(segments, self.network.trunk_output, self._images)

    def unused_parameters(self) -> list[nn.Parameter]:
        return self.network.unused_parameters()

    def evaluate(self, draw: bool) -> dict[str, float]:
        if self._test is None:
            return {}
        features = self._test.features(self.network)
        if draw:
            self.run.draw("neighbours.png", self._test.plot, *features)
        return self._test.score(*features)

    def draw_history(self, history: list[Record]) -> None:
        self.run.draw("history.png", plot_history, history, dict(self.panels))
