import json
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import GOLDEN, assert_all_near, assert_near, golden, gradients, under

from cdkernels.compat import agra
from cdkernels.inference.evaluation import class_scores
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.agra.foreign_keys import infer_agra_architecture

FLAGS = True, True, False, False, False, True
BUILDERS = {
    "ir18": lambda: agra.IR(18, *FLAGS),
    "ir50": lambda: agra.IR(50, *FLAGS),
    "mobilenet": lambda: agra.MobileNetV2(*FLAGS),
    "vgg": lambda: agra.VGG(*FLAGS),
    "gcn": lambda: agra.GCNwithIntraAndInterMatrix(64, 128, 64),
    "bank_mean": lambda: agra.CountMeanOfFeature(384),
    "bank_cov": lambda: agra.CountMeanAndCovOfFeature(384),
    "bank_cluster": lambda: agra.CountMeanOfFeatureInCluster(384),
    "discriminator_cdan": lambda: agra.AdversarialNetwork(2688, 512),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_keys_and_shapes_are_the_authors(name):
    want = json.loads((GOLDEN / "agra_checkpoint_keys.json").read_text())[name]
    with torch.device("meta"):
        state = BUILDERS[name]().state_dict()
    assert [(key, list(value.shape)) for key, value in state.items()] == list(want.items())


def uniform(seed, shape):
    return torch.from_numpy(np.asarray(2 * np.random.RandomState(seed).random_sample(shape) - 1))


def recipe_weights(network, seed, gain):
    state, seen = {}, {}
    for key, value in network.state_dict().items():
        u = uniform((zlib.crc32(key.encode()) + seed) % 2**32, value.shape)
        if key.endswith(("Matrix", "num_batches_tracked")):
            u = value
        elif key.endswith("running_var"):
            u = 1 + u / 4
        elif key.endswith("weight"):
            u = u * (gain / value[0].numel()) ** 0.5 if value.dim() > 1 else 0.75 + u / 4
        elif not key.endswith("Mean.running_mean"):
            u = u / 10
        state[key] = seen.setdefault(value.data_ptr(), u.to(value.dtype))
    return state


@pytest.mark.parametrize("name", ["ir18", "ir50", "mobilenet", "vgg"])
def test_whole_models_match_the_authors(name):
    case, network = golden("agra_model", name), BUILDERS[name]().eval()
    state = recipe_weights(network, int(case["seed"]), float(case["gain"]))
    network.load_state_dict(state)
    assert infer_agra_architecture(state)["create"] == {
        "arch": name,
        "num_classes": 7,
        "local": True,
        "bank": "cluster",
    }
    images = 2 * uniform(int(case["seed"]), (2, 3, 112, 112)).float()
    with torch.no_grad():
        outputs = network(images, case["locations"], False, "Target")
    for key, got in zip(("feature", "pred", "loc_pred"), outputs, strict=True):
        assert_near(got, case[key], 1e-4, key)


@pytest.mark.parametrize("number", range(6))
def test_the_head_matches_the_authors(each_backend, number):
    case = golden("agra_model", f"head{number}", each_backend.device)
    clusters, training, classify, is_target = case["mode"].tolist()
    network = AgraNetwork("small", bank="cluster" if clusters else "mean", dropout=0).to(
        each_backend.device
    )
    state = under(golden("agra_model", "head"), "param")
    state = {
        k: v[0] if k.endswith("Mean.running_mean") and not clusters else v for k, v in state.items()
    }
    assert not network.train(bool(training)).load_state_dict(state, strict=False).unexpected_keys
    domain = "source" if classify else "both" if training else "target" if is_target else "source"
    outputs = dict(
        zip(
            ("feature", "pred", "loc_pred"),
            network.head(case["f"].requires_grad_(), domain),
            strict=True,
        )
    )
    tolerance = 5e-5 if clusters else 1e-3
    assert_all_near(outputs, {key: case[key] for key in outputs}, tolerance)
    if training:
        torch.autograd.backward(list(outputs.values()), [case[f"grad_{key}"] for key in outputs])
        assert_near(case["f"].grad, case["grad_f"], tolerance)
        assert_all_near(gradients(network), under(case, "grad"), tolerance)
        for key, want in under(case, "after").items():
            assert_near(network.state_dict()[key], want, tolerance, key)


def test_metrics_match_the_authors():
    case = golden("agra_model", "metrics")
    scores = class_scores(case["labels"].numpy(), case["logits"].argmax(1).numpy(), "0123456")
    assert [scores[k] for k in ("accuracy", "precision", "recall", "f1")] == pytest.approx(
        case["out"].tolist(), abs=1e-6
    )


def test_the_authors_calls_work_and_an_odd_transfer_batch_is_refused():
    network = agra.VGG()
    batch = (torch.randn(4, 3, 16, 16), torch.zeros(4, 5, 2, dtype=torch.int64), None)
    agra.Initialize_Mean(SimpleNamespace(source_loader=[batch], target_loader=[batch]), network)
    assert network.TargetMean.running_mean.any()
    assert [group["lr_mult"] for group in network.get_parameters()] == [1] * 4 + [10] * 7
    with pytest.raises(ValueError, match="even number of images"):
        network.train()(batch[0][:3], batch[1][:3], False)
    feature, pred, local = agra.VGG_onlyGlobal()(*batch[:2], False)
    assert (feature.shape, pred.shape, local) == ((4, 64), (4, 7), None)
