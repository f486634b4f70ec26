"""A whole epoch of IDM on WARD's JPEG files: extraction, pseudo-labels, steps and evaluation."""

import collections
import contextlib
import time

import numpy as np
import plain_data
import plain_idm
import torch
import torchvision
from harness import OURS
from support import dense_retrieval as dense
from support import unpack_ward

import cdkernels
from cdkernels.data import read_domain
from cdkernels.data.image_set import identities_to_train
from cdkernels.data.loading.samplers import identity_batches
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.idm import stages

BATCH, STEPS = 64, 37  # one pass over the 2,365 training images


class Stopwatch:
    """Seconds by part. A part that runs within another is taken out of that one's time."""

    def __init__(self, device):
        self.seconds, self._open = collections.Counter(), []
        self._wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    @contextlib.contextmanager
    def part(self, name, wait=True):
        start = time.perf_counter()
        self._open.append(name)
        yield
        self._wait() if wait else None
        self._open.pop()
        self.seconds[name] += (spent := time.perf_counter() - start)
        if self._open:
            self.seconds[self._open[-1]] -= spent

    def waiting_for(self, batches):
        """The host's wait alone: to wait for a GPU here would stop the steps from overlapping."""
        batches = iter(batches)
        while True:
            with self.part("waiting for input", wait=False):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def shares(self):
        total = sum(self.seconds.values())
        return ", ".join(
            f"{name} {spent / total:.1%}" for name, spent in self.seconds.most_common()
        )


def plain_score(network, data, size, device):
    query, gallery = data.split("query"), data.split("gallery")
    found = [plain_data.extract(network, part.images, size, device) for part in (query, gallery)]
    ids = query.ids, gallery.ids, query.cameras, gallery.cameras
    return dense.evaluate_rank(dense.squared_distances(*found), *ids)[1]


def plain_epoch(data, size, device, weights):
    train, classes = identities_to_train(data)
    rng = np.random.default_rng(0)
    network = plain_idm.Network("resnet18", classes + len(train), weights).to(device)
    optimizer = torch.optim.Adam(network.parameters(), 3.5e-4, weight_decay=5e-4)
    memory, watch = cdkernels.XBM(2 * len(train), 512).to(device), Stopwatch(device)
    untrained = plain_score(network, data, size, device)

    with watch.part("extraction"):
        features = plain_data.extract(network, train.images, size, device)
    with watch.part("pseudo-labels"):
        clusters = dense.pseudo_labels(features).numpy()
    with watch.part("steps"):
        sides = train.ids, np.where(clusters < 0, -1, classes + clusters)
        plans = [identity_batches(ids, train.cameras, STEPS, BATCH, 4, rng) for ids in sides]
        labels = torch.from_numpy(np.concatenate([sides[0][plans[0]], sides[1][plans[1]]], axis=1))
        files = plain_data.Files(train.images, size, augment=True)
        loaders = [plain_data.loader(files, device, batch_sampler=plan.tolist()) for plan in plans]
        for step, halves in enumerate(watch.waiting_for(zip(*loaders, strict=True))):
            outputs = network.train()(torch.cat([half.to(device) for half in halves]))
            loss = plain_idm.step_loss(
                outputs, labels[step].to(device), int(sides[1].max()) + 1, memory
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    with watch.part("evaluation"):
        mean_ap = plain_score(network, data, size, device)
    with watch.part("saving"):
        torch.save(network.state_dict(), data.path / "plain.pt")
    return watch, untrained, mean_ap


def our_epoch(data, size, device, weights, out, monkeypatch):
    """The trainer itself. Decoding and the scores before training come once in a run, not per epoch."""
    watch, run_epoch = Stopwatch(device), Run._run_epoch

    def timed(owner, name, part):
        monkeypatch.setattr(owner, name, watch.part(part)(getattr(owner, name)))

    def timed_epoch(*arguments):
        timed(stages.Adaptation, "evaluate", "evaluation")
        timed(stages.Adaptation, "_cluster_target", "extraction")
        timed(stages, "cluster", "pseudo-labels")
        timed(Run, "_save", "saving")
        timed(Run, "draw", "plots")
        with watch.part("steps"):
            return run_epoch(*arguments)

    def augmented(*draws, untimed=stages.augmented):
        return watch.waiting_for(untimed(*draws))

    monkeypatch.setattr(Run, "_run_epoch", timed_epoch)
    monkeypatch.setattr(stages, "augmented", augmented)
    settings = {"source": data.path, "target": data.path, "cache": out / "cache", "device": device}
    settings |= {"arch": "resnet18", "weights": str(weights), "height": size[0], "width": size[1]}
    settings |= {"epochs": 1, "iters": STEPS, "batch_size": BATCH, "group_size": 0}
    return watch, cdkernels.train("idm", recipe="paper", out=out / "run", **settings).scores["mAP"]


def test_resnet18_epoch(record, device, tmp_path, monkeypatch):
    data, size = read_domain(unpack_ward(tmp_path)), (128, 48) if device == "cpu" else (256, 128)
    weights = tmp_path / "start.pt"  # random starts differ by as much as an epoch gains
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    ours, our_score = our_epoch(data, size, device, weights, tmp_path, monkeypatch)
    plain, untrained, their_score = plain_epoch(data, size, device, weights)
    print(f"mAP: untrained {untrained:.3f}, ours {our_score:.3f}, eager {their_score:.3f}")
    assert min(our_score, their_score) > untrained + 0.03
    assert abs(our_score - their_score) < 0.05
    seconds = {OURS: [sum(ours.seconds.values())], "eager": [sum(plain.seconds.values())]}
    record(seconds, note=f"{size[0]} x {size[1]}; ours: {ours.shares()}; eager: {plain.shares()}")
