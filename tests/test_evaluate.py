import json
import shutil

import pytest
import scipy.stats
import torch
from conftest import fails, make_photos, run

import data
import evaluate
from svdvit import load_checkpoint


def as_json(capsys, *arguments):
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_scores_by_hand():
    logits = torch.tensor([[6.0, 5, 4, 3, 2, 1]]).repeat(5, 1)
    scores = evaluate.score(logits, [0, 0, 0, 4, 5])
    assert [scores[key] for key in ("top1", "top5", "mean_per_class", "count")] == pytest.approx(
        [60, 80, 100 / 3, 5]
    )
    assert evaluate.score(torch.zeros(2, 4), [0, 3])["top5"] is None


@pytest.mark.parametrize("right, count", [(0, 5), (5, 5), (1, 1), (1234, 1389)])
def test_the_interval_matches_scipy(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert evaluate._wilson(right / count, count) == pytest.approx(
        [100 * x for x in expected], abs=1e-4
    )


@pytest.mark.parametrize("changes", [{}, {"val_fraction": 0.3}, {"freeze": 2, "augment": False}])
def test_it_repeats_the_runs_scores_from_any_folder(photos, tmp_path, capsys, monkeypatch, changes):
    scores = run("photos", "run", **changes)
    del scores["out"]
    monkeypatch.chdir(photos / "gull")
    assert as_json(capsys, tmp_path / "run/ckpt.pt", "--split", scores["split"]) == scores


def test_the_split_is_remembered(checkpoint, photos, tmp_path, capsys):
    before = as_json(capsys, checkpoint)
    for i in range(9):
        data.draw_shape(i)[0].save(photos / "gull" / f"0-new-{i}.png")
    assert as_json(capsys, checkpoint) == before and before["count"] == 3
    moved = shutil.move(photos, tmp_path / "moved")
    assert as_json(capsys, checkpoint, "--dataset", moved) == before
    (moved / load_checkpoint(checkpoint)[1]["held_out"]["test"][0]).unlink()
    assert "are not in the folder" in fails(evaluate.main, checkpoint, "--dataset", moved)


def test_a_new_folder_is_scored_whole(checkpoint, tmp_path, capsys):
    (tmp_path / "new" / "wren").mkdir(parents=True)
    for i in range(4):
        data.draw_shape(i)[0].save(tmp_path / "new" / "wren" / f"new-{i}.png")
    assert as_json(capsys, checkpoint, "--dataset", "new")["count"] == 4
    make_photos(tmp_path / "new", ["dodo"])
    assert "dodo" in fails(evaluate.main, checkpoint, "--dataset", "new")


def test_photos_get_the_models_answer(checkpoint, photos, capsys):
    paths = [photos / "gull/0.png", photos / "wren/1.png"]
    model, saved = load_checkpoint(checkpoint)
    for path, answer in zip(paths, as_json(capsys, checkpoint, *paths), strict=True):
        image = data.to_tensor(data.center_crop(data.read_image(path), 16, 0.875))
        probability, best = model(image[None])[0].softmax(0).max(0)
        assert answer == {
            "path": str(path),
            "label": saved["classes"][best],
            "probability": pytest.approx(probability.item(), abs=1e-5),
        }


def test_missing_things_are_named(checkpoint):
    assert "gone.pt" in fails(evaluate.main, "gone.pt")
    assert "gone.jpg" in fails(evaluate.main, checkpoint, "gone.jpg")
    assert "no val images" in fails(evaluate.main, checkpoint, "--split", "val")


def test_a_precision_that_the_device_lacks_becomes_float32(capsys):
    assert evaluate._pick_precision({"precision": "float16"}, torch.device("cpu")) == "float32"
    assert "no native float16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_bf16": False}, "bfloat16"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, "bfloat16"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, "float32"),
        ({"cpu_name": "AMD Ryzen", "avx512_bf16": False, "amx_bf16": False}, "float32"),
        ({"cpu_name": "Apple M1"}, "float32"),
    ],
)
def test_a_cpu_uses_bfloat16_only_where_it_is_faster(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert evaluate._native_precision(torch.device("cpu")) == expected
