"""Scores by group, from a folder's layout to a grid's report."""

import io
import json
import tarfile
from pathlib import Path

import pytest
import scipy.stats
import torch
from conftest import as_json, fails, flags, noise_photos, run
from PIL import Image

import data
import evaluate
import train
from experiments import backgrounds, group_report, report
from support.scores import describe


def scored(sizes, right):
    """The scores of photos in these folders, of which the first so many in each are right."""
    names = [f"test/{folder}/{i}.jpg" for folder, size in sizes.items() for i in range(size)]
    labels = [int(name.startswith("test/b")) for name in names]
    hits = [i < right.get(folder, size) for folder, size in sizes.items() for i in range(size)]
    answers = [label if hit else 1 - label for label, hit in zip(labels, hits, strict=True)]
    return evaluate.score(torch.eye(2)[answers], data.Split(names, labels, ["a", "b"], names))


def test_each_group_gets_its_accuracy_and_the_worst_is_named():
    scores = scored({"a/land": 40, "a/water": 10, "b/land": 8, "b": 6}, {"a/water": 7, "b/land": 2})
    found = {name: group["top1"] for name, group in scores["groups"].items()}
    assert found == {"a/land": 100, "a/water": 70, "b": 100, "b/land": 25}
    interval = [100 * x for x in scipy.stats.binomtest(2, 8).proportion_ci(method="wilson")]
    expected = {"group": "b/land", "top1": 25, "top1_interval": pytest.approx(interval), "count": 8}
    assert scores["worst_group"] == expected


def test_without_subfolders_there_are_no_groups():
    assert not scored({"a": 40, "b": 40}, {}).keys() & {"groups", "worst_group"}


def test_a_bad_group_among_many_small_ones_is_named_and_the_rest_do_not_flood_the_output():
    scores = scored(
        {f"a/clip{i}": 12 for i in range(200)} | {"b": 50, "a/x": 4}, {"a/clip7": 0, "a/x": 0}
    )
    assert scores["worst_group"]["group"] == "a/clip7" and len(describe(scores).splitlines()) == 12


@pytest.mark.parametrize("classes", [list("abcde"), ["+ve", "-ve"]])
def test_train_and_the_report_name_the_same_worst_group_with_the_same_interval(classes, capsys):
    for name, colour in zip(classes, ["red", "green", "blue", "yellow", "cyan"], strict=False):
        for place in f"train/{name}", f"test/{name}/land", f"test/{name}/water":
            noise_photos(f"set/{place}", count=8)
            paint = Image.new(
                "RGB", (96, 64), "green" if place == f"test/{classes[0]}/water" else colour
            )
            for path in Path("set", place).iterdir():
                Image.blend(Image.open(path), paint, 0.7).save(path)
    worst = run("set", "run", variant="cls", epochs=8, augment=False)["worst_group"]
    high = 100 * scipy.stats.binomtest(0, 8).proportion_ci(method="wilson").high
    assert (worst["group"], worst["top1_interval"]) == (
        f"{classes[0]}/water",
        pytest.approx([0, high]),
    )
    report.main(["run"])
    assert f"| 0.0 [0.0, {high:.1f}] in {classes[0]}/water |" in (out := capsys.readouterr().out)
    assert len(classes) > 2 or out.count(f"100.0 [{100 - high:.1f}, 100.0]") == 3


def test_of_many_large_groups_only_the_worst_are_printed():
    scores = scored({f"{c}/{i}": 30 for c in "ab" for i in range(50)}, {"b/49": 3})
    text = describe(scores)
    assert len(scores["groups"]) == 100 and len(text.splitlines()) == 11 and "b/49" in text


def test_train_evaluate_and_the_report_all_give_the_groups(capsys):
    groups = [f"{bird}/{place}" for bird in ("gull", "tern") for place in ("land", "water")]
    noise_photos(
        *(f"set/{part}/{group}" for part in ("train", "test") for group in groups), count=6
    )
    train.main(flags("set", "run", variant="foreground"))
    printed, scores = capsys.readouterr().out, as_json(capsys, "run")
    assert list(scores["groups"]) == groups and all(group in printed for group in groups)
    assert (
        json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["groups"]
        == scores["groups"]
    )
    report.main(["run"])
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.count("]") == 5]
    figures = [float(cell.split()[0]) for cell in row.split("|")[3:-1]]
    expected = [*scores["groups"].values(), scores["worst_group"]]
    assert figures == pytest.approx([group["top1"] for group in expected], abs=0.06)


def test_the_worst_groups_lead_is_paired_where_it_can_be():
    def runs(*rights):
        correct = "".join("1" * right + "0" * (40 - right) for right in rights)
        return {0: {"correct": correct, "images": "", "groups": [["a/x", 40], ["a/y", 40]]}}

    def lead(ours, theirs):
        model = group_report.Model("", "", ours, {"cls": theirs})
        return group_report.cells(model)["Worst, minus cls"]

    ends = scipy.stats.ttest_1samp([100] * 4 + [0] * 36, 0).confidence_interval()
    assert lead(runs(24, 40), runs(20, 40)) == f"+10.0 [{ends.low:+.1f}, {ends.high:+.1f}]"
    assert lead(runs(40, 24), runs(20, 40)).startswith("+10.0 [-11.")
    assert lead(runs(40, 40), runs(40, 40)) == "+0.0 [-8.8, +8.8]"


def test_a_report_pools_many_groups_by_their_folders_names():
    groups = [[f"bird {i}/{place}", 3] for i in range(20) for place in ("own", "swapped")]
    found = group_report.members({"groups": groups})
    assert {name: len(images) for name, images in found.items()} == {"*/own": 60, "*/swapped": 60}


def test_waterbirds_is_downloaded_and_laid_out(server, monkeypatch):
    folder, address = server
    rows = [f"{i},001.Bird/{i}.jpg,{i % 2},{i // 4},{i // 2 % 2},/x.jpg" for i in range(12)]
    files = {f"001.Bird/{i}.jpg": str(i) for i in range(12)}
    files["metadata.csv"] = "\n".join(["img_id,img_filename,y,split,place,place_filename", *rows])
    with tarfile.open(folder / "w.tar.gz", "w:gz") as tar:
        for name, text in files.items():
            (info := tarfile.TarInfo(f"{backgrounds.ARCHIVE}/{name}")).size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    monkeypatch.setattr(backgrounds, "URL", f"{address}/w.tar.gz")
    for _ in range(2):
        backgrounds.main(["--data-dir", "here"])
    found = {
        path.parent.as_posix(): path.read_text() for path in Path("here/waterbirds").rglob("*.jpg")
    }
    assert len(found) == 12 and found["here/waterbirds/train/waterbird/land"] == "1"
    assert found["here/waterbirds/val/landbird/water"] == "6"
    assert found["here/waterbirds/test/waterbird/water"] == "11"


@pytest.mark.parametrize("comma, last", [(",", ""), (";", "Total;3;3;"), ("\t", "\t\t\t")])
def test_waterbirds_index_as_a_spreadsheet_saves_it(comma, last):
    (source := Path(backgrounds.ARCHIVE)).mkdir()
    lines = ["img_filename,y,split,place", "a/1.jpg,0,0,1", "a/2.jpg,1,2,0"]
    (source / "metadata.csv").write_text(
        "\r\n".join([*lines, last]).replace(",", comma), "utf-8-sig"
    )
    found = [name for name, _ in backgrounds.waterbirds(Path())]
    assert found == ["train/landbird/water/1.jpg", "test/waterbird/land/2.jpg"]


def test_two_photos_of_one_name_in_a_group_are_refused_and_both_kept():
    for name in "ab":
        Path(backgrounds.ARCHIVE, name).mkdir(parents=True)
        Path(backgrounds.ARCHIVE, name, "1.jpg").write_text(name)
    index = "img_filename,y,split,place\na/1.jpg,0,0,1\nb/1.jpg,0,0,1"
    Path(backgrounds.ARCHIVE, "metadata.csv").write_text(index)
    assert "1.jpg" in fails(backgrounds.main, "--data-dir", ".")
    assert sorted(path.read_text() for path in Path().rglob("*.jpg")) == ["a", "b"]
