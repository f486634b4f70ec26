"""Training and trained models from Python."""

import pickle
import re
import warnings

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import ROOT, assert_identical, sweep
from support.runs import (
    call,
    checkpoint,
    failure,
    history,
    quick_command,
    result,
    write_digit_files,
    write_digits,
)
from support.toy_method import toy_network
from torch import distributed

import cdkernels
from cdkernels.inference.networks import NETWORKS
from cdkernels.trainers.registry import METHODS, Entry

QUICK = {"height": 16, "width": 16, "batch_size": 16, "epochs": 2}
QUICK_IDM = QUICK | {"warmup_iters": 10, "iters": 3, "k1": 10}


@pytest.fixture
def data(tmp_path):
    return {
        "source": write_digits(tmp_path / "source.npz"),
        "target": write_digits(tmp_path / "target.npz", 900),
    }


def test_a_method_added_by_one_entry_trains_resumes_loads_embeds_and_exports(
    data, tmp_path, monkeypatch
):
    monkeypatch.setitem(METHODS, "toy", Entry("support.toy_method", "a linear embedding"))
    monkeypatch.setitem(NETWORKS, "toy", toy_network)
    whole = cdkernels.train("toy", images=data["source"], out=tmp_path / "whole", epochs=3)
    result("train", "toy", "--images", data["source"], "--out", tmp_path / "run")
    resumed = cdkernels.train("toy", out=tmp_path / "run", resume=True, epochs=3)
    assert (resumed.scores, len(resumed.history)) == (whole.scores, 3)
    model = resumed.load()
    assert_identical(model.embed(data["target"])[1], whole.load().embed(data["target"])[1])
    assert model.evaluate(data["target"])["mAP"] > 0.3
    assert model.export(tmp_path / "toy.pt2") < 1e-4


@pytest.mark.parametrize("method", ["idm", sweep("dgd"), sweep("agra")])
def test_python_and_the_command_line_give_the_same_bits(method, tmp_path):
    scores = result(*quick_command(method, tmp_path))
    source, target = tmp_path / "source.npz", tmp_path / "target.npz"
    settings = {
        "idm": QUICK_IDM | {"source": source, "target": target},
        "dgd": QUICK | {"domain": [source, target], "iters": 4},
        "agra": QUICK | {"source": source, "target": target, "source_iters": 20, "iters": 3},
    }[method]
    trained = cdkernels.train(method, out=tmp_path / "python", **settings)
    assert (trained.scores, history(trained.folder)) == (scores, history(tmp_path / "run"))
    assert [record["loss"] for record in trained.history] == [
        r["loss"] for r in history(trained.folder)
    ]
    assert_identical(*(checkpoint(tmp_path / name)["state_dict"] for name in ("run", "python")))


def test_a_call_leaves_the_callers_state_as_it_was(data, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        generator, deterministic = torch.get_rng_state(), torch.backends.cudnn.deterministic
        with torch.no_grad():
            options = QUICK_IDM | {"backend": "reference", "device": torch.device("cpu")}
            model = cdkernels.train("idm", out=tmp_path / "run", **data, **options).load()
            assert not torch.is_grad_enabled()
        model.embed(data["target"])
        model.export(tmp_path / "model.pt")
        assert torch.equal(torch.get_rng_state(), generator)
        assert torch.backends.cudnn.deterministic == deterministic
        assert (distributed.is_initialized(), cdkernels.active_backend(torch.ones(1))) == (
            True,
            "cpu",
        )
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("imd", {}, "did you mean idm"),
        ("idm", {"epoch": 1}, "no setting `epoch`; did you mean `epochs`"),
        ("idm", {"arm": "noidm"}, "did you mean no-idm"),
        ("idm", {"arch": "resnet-50"}, "did you mean resnet50"),
        ("idm", {"recipe": "papers"}, "did you mean paper"),
        ("idm", {"epochs": "3"}, "`epochs`: expected a whole number, got '3'"),
        ("idm", {"epochs": True}, "`epochs`: expected a whole number"),
        ("idm", {"lr": float("nan")}, "`lr`: expected at least 0"),
        ("idm", {"use_xbm": "no"}, "`use_xbm`: expected True or False"),
        ("idm", {"source": 3}, "`source`: expected text or a path"),
        ("idm", {"source": ""}, "needs `source`"),
        ("idm", {"dropout": 2}, "`dropout`: expected a finite value below 1"),
        ("idm", {"mean": [0.5]}, "`mean`: expected red, green and blue"),
        ("dgd", {"domain": "abc"}, "abc: no such file"),
        ("dgd", {"domain": "abc", "pipeline": ["nope"]}, "`pipeline`: expected one of"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_written(
    method, settings, message, data, tmp_path
):
    with pytest.raises(cdkernels.InputError, match=message) as caught:
        cdkernels.train(
            method, out=tmp_path / "run", **(data if method == "idm" else {}) | settings
        )
    assert not (tmp_path / "run").exists()
    assert pickle.loads(pickle.dumps(caught.value)).setting == caught.value.setting


def test_the_command_line_suggests_flags_and_keeps_a_bugs_traceback(tmp_path, monkeypatch, capsys):
    from cdkernels.cli import main

    with pytest.raises(SystemExit):
        main(["train", "idm", "--out", "unused", "--batchsize", "4"])
    assert "did you mean --batch-size?" in capsys.readouterr().err
    assert "`a`: no such checkpoint" in failure("evaluate", "`a`", "--data", "unused")
    monkeypatch.setattr(cdkernels, "train", lambda *_, **__: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        call("train", "idm", "--out", tmp_path)


def test_images_may_be_a_folder_a_list_of_paths_or_pictures(data, tmp_path):
    model = cdkernels.train("idm", out=tmp_path / "run", **data, **QUICK_IDM | {"epochs": 1}).load()
    files = write_digit_files(tmp_path / "crops", ["=a.png", "b/c.png"])
    names, features = model.embed(tmp_path / "crops")
    assert (names, features.dtype) == (["=a.png", "b/c.png"], np.float32)
    assert model.embed(files)[0] == list(map(str, files))
    assert_identical(model.embed(files)[1], features)
    assert_identical(model.embed([Image.open(file) for file in files])[1], features)
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    for given in (pixels, torch.from_numpy(pixels), list(pixels)):
        assert_identical(model.embed(given)[1], features)
    assert model.embed(pixels[0])[1].shape == (1, features.shape[1])
    for wrong, message in (
        ([], "empty list"),
        ([3], "a path, a PIL image or its pixels"),
        (np.zeros((8, 8, 3)), "expected uint8 RGB"),
        (torch.zeros(3, 8, 8, dtype=torch.uint8), "expected uint8 RGB"),
        (["no.png"], "no.png"),
    ):
        with pytest.raises(cdkernels.InputError, match=message):
            model.embed(wrong)
    with pytest.raises(cdkernels.InputError, match="has no classes"):
        model.predict(files)


def test_recipes_are_only_values_and_only_the_command_line_spells_flags():
    for file in (ROOT / "cdkernels").rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        assert not re.search(r"recipe (==|!=|in )", source), file
        if file.parent.name != "cli" and file.name not in ("settings.py", "_api.py"):
            assert not re.search(r"(?<!-)--[a-z]", source), file


def test_16_bits_warn_where_torch_is_slow_at_them(data, tmp_path, monkeypatch):
    monkeypatch.setattr("cdkernels.inference.devices.has_onednn_for", lambda dtype: False)
    settings = QUICK_IDM | {"epochs": 1, "device": "cpu", "precision": "bfloat16"}
    with pytest.warns(UserWarning, match="no fast bfloat16 convolutions"):
        trained = cdkernels.train("idm", out=tmp_path / "run", **data, **settings)
    with pytest.warns(UserWarning, match="no fast bfloat16 convolutions"):
        cdkernels.load(trained.folder, device="cpu", precision="bfloat16")
    with warnings.catch_warnings(action="error"):
        cdkernels.load(trained.folder, device="cpu")


def test_16_bit_extraction_stays_near_float32(data, tmp_path):
    trained = cdkernels.train("idm", out=tmp_path / "run", **data, **QUICK_IDM | {"epochs": 1})
    want = trained.load().embed(data["target"])[1]
    for precision in ("bfloat16", "float16"):
        embed = "embed", trained.folder, data["target"], "--out", tmp_path / "features.npy"
        assert call(*embed, "--precision", precision)[0] == 0
        got = np.load(tmp_path / "features.npy")
        assert (got.dtype, 0 < np.abs(got - want).max() < 0.02) == (np.float32, True)
        scores = result(
            "evaluate", trained.folder, "--data", data["target"], "--precision", precision
        )
        assert scores["mAP"] == pytest.approx(trained.scores["mAP"], abs=1 / 30)  # one query


def test_a_network_with_a_weight_of_five_dimensions_is_placed(data, tmp_path, monkeypatch):
    create_model = timm.create_model

    def with_volume_filter(*arguments, **options):
        trunk = create_model(*arguments, **options)
        trunk.volume = torch.nn.Conv3d(2, 2, 3)
        return trunk

    monkeypatch.setattr(timm, "create_model", with_volume_filter)
    brief = QUICK | {"arch": "timm/test_resnet", "weights": "none", "epochs": 1, "iters": 1}
    run = cdkernels.train("supervised", data=data["source"], out=tmp_path / "run", **brief)
    assert np.isfinite(run.history[-1]["loss"])
