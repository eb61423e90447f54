import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.stats
import torch
from conftest import fails, make_photos, run
from PIL import Image

from experiments import foreground
from support.shapes import SHAPES, draw_shape


def measure(capsys, *arguments):
    capsys.readouterr()
    foreground.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def row(result, name, layer=None):
    return next(r for r in result["rows"] if (r["measure"], r["layer"]) == (name, layer))


def test_auc_matches_scipy_ties_included():
    torch.manual_seed(0)
    maps, region = torch.randint(5, (4, 30)).float(), torch.rand(4, 30)
    for auc, values, inside in zip(foreground.auc(maps, region), maps, region > 0.5, strict=True):
        wins = scipy.stats.mannwhitneyu(values[inside], values[~inside]).statistic
        assert auc == pytest.approx(wins / (inside.sum() * (~inside).sum()))
    assert foreground.auc(maps, torch.zeros(4, 30)).isnan().all()


def test_a_perfect_map_beside_its_controls():
    region = torch.eye(16)[[0, 3]]  # two images, each with one foreground patch in a corner
    shares = {
        k: v.mean().item()
        for k, v in foreground.controlled(foreground.share, region, region).items()
    }
    assert (shares["value"], shares["chance"], shares["other"]) == (1, 1 / 16, 0)
    assert shares["centre"] < 0.01


def test_folders_of_photos_and_masks(checkpoint, capsys):
    for folder in ("images", "masks", "ones"):
        Path(folder).mkdir()
    for seed in range(6):
        image, mask = draw_shape(seed)
        image.save(f"images/{seed}.jpg")
        mask.save(f"masks/{seed}.png")
        Image.fromarray(np.asarray(mask) // 255).save(f"ones/{seed}.png")
    arguments = ["--checkpoint", checkpoint, "--images", "images", "--masks"]
    result = measure(capsys, *arguments, "masks")
    assert result == measure(capsys, *arguments, "ones")
    area = np.mean([np.asarray(draw_shape(seed)[1]) / 255 for seed in range(6)])
    for name, layer in ("mask IoU", None), ("attention: foreground share", 3):
        assert row(result, name, layer)["chance"][0] == pytest.approx(area, abs=1e-4)
    Path("masks/3.png").unlink()
    assert "3.jpg" in fails(foreground.main, *arguments, "masks")


def test_seeds_are_pooled_and_models_compared(tmp_path, capsys):
    photos = make_photos(tmp_path / "set", list(SHAPES))
    names = [
        run(photos, f"{variant}{seed}", variant=variant, seed=seed)["out"] + "/ckpt.pt"
        for variant in ("cls", "spc")
        for seed in (0, 1)
    ]
    result = measure(capsys, "--dataset", "shapes", "--last", 12, "--checkpoint", *names)
    plain, spc = (r for r in result["rows"] if (r["measure"], r["layer"]) == ("attention: AUC", 3))
    name = "spc iterations=1 rank=4 sketch_size=6 at layer 2"
    assert (plain["model"], spc["model"], spc["seeds"]) == ("cls", name, 2)
    assert spc["minus first"][0] == pytest.approx(spc["value"][0] - plain["value"][0], abs=2e-4)
    assert row(result, "accuracy")["chance"][0] == 0.25


def test_cubs_boxes(real_data):
    birds = foreground.from_dataset("cub", real_data)
    assert birds[0][0]()[1].getbbox() == pytest.approx((45.8, 20.6, 294.1, 252.9), abs=1)


def test_the_mask_beats_its_controls_on_real_photos(real_data, real_weights, capsys):
    result = measure(
        capsys,
        "--images",
        real_data / "ecssd/images",
        "--masks",
        real_data / "ecssd/masks",
        "--last",
        24,
    )
    iou = row(result, "mask IoU")
    assert result["iou"] == iou["value"][0] > 0.1 + max(iou[c][0] for c in ("centre", "other"))


def test_pretrained_weights_at_another_size(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(foreground, "preprocess", spy := Mock(wraps=foreground.preprocess))
    arguments = ["--dataset", "shapes", "--last", 2, "--image-size", 48]
    measure(capsys, *arguments, "--weights", checkpoint)
    assert [call.args[1] for call in spy.call_args_list] == [48, 48]
    assert "its own size" in fails(foreground.main, *arguments, "--checkpoint", checkpoint)


def test_models_are_paired_by_seed_and_not_by_position():
    def model(lead, *seeds):
        return {s: {(None, "x"): {"value": torch.arange(4.0) + 10 * s + lead}} for s in seeds}

    rows = foreground._summarize({"a": model(0, 0, 1, 2), "b": model(1, 3, 2, 1), "c": model(1, 7)})
    assert [row.get("minus first") for row in rows] == [None, [1, 0], None]
