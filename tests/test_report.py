import csv
import math
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from conftest import ROOT, fails, run
from PIL import Image

import train
from experiments import records, report, report_picture


def record(variant, seed, correct, dataset="cars", images="same", **settings):
    layer = {} if variant == "cls" else {"layer": 11, "signs": "first"}
    return {
        "settings": {"dataset": dataset, "variant": variant, **layer, **settings},
        "seed": seed,
        "paper": None,
        "baseline": False,
        "split": "test",
        "curve": [1, 2],
        "images": images,
        "correct": correct,
    }


def rows(runs):
    report.write(runs, Path("r"))
    return list(csv.DictReader(Path("r.csv").read_text("utf-8").splitlines()))


def test_a_label_names_only_the_settings_that_its_variant_uses():
    found = rows(
        [
            record("cls", 0, "10"),
            record("mean", 0, "10"),
            record("mean", 0, "10", normalize=True),
            record("spc", 0, "10"),
            record("spc", 0, "10", signs="solver"),
        ]
    )
    assert [row["model"] for row in found] == [
        "cls",
        "mean",
        "mean normalize",
        "spc",
        "spc signs=solver",
    ]


def test_a_report_with_no_pairs_has_no_legend():
    lines = report.markdown([record("cls", 0, "10")]).splitlines()[2:]
    assert [line[:1] for line in lines] == ["|"] * 3


def test_each_setting_is_paired_with_the_plain_vit_of_its_recipe():
    found = rows(
        [
            record("cls", 0, "1000"),
            record("cls", 1, "0000"),
            record("cls", 0, "1111", freeze=9),
            record("spc", 0, "1100"),
            record("spc", 1, "1110"),
            record("spc", 2, "1111"),
            record("spc", 0, "1100", freeze=9),
            record("mean", 0, "1111", images="other"),
        ]
    )
    assert [(row["model"], row["top1"], row["sd"], row["minus cls"]) for row in found[2:]] == [
        ("spc freeze=0", "75.0", "25.0", "50.0"),
        ("spc freeze=9", "50.0", "", "-50.0"),
        ("mean freeze=0", "100.0", "", ""),
    ]
    assert "0 of 2 exclude zero" in Path("r.md").read_text("utf-8")
    assert "other images" in Path("r.md").read_text("utf-8")
    with Image.open("r.png") as plot:
        assert len(plot.convert("RGB").getcolors(10**6)) > 10


@pytest.mark.parametrize("figure, verdict", [(86.74, "+2.24, inside"), (42.18, "-42.32, outside")])
def test_the_papers_difference_stands_beside_ours(figure, verdict):
    assert rows(on_cub(figure))[1]["paper inside"] == str("inside" in verdict)
    text = Path("r.md").read_text("utf-8")
    assert text.startswith("These runs have the paper's") and f"| {verdict} our interval |" in text


def on_cub(figure=86.74, images=5794, **settings):
    plain, spc = "10" * (images // 2), "01" * 2500 + "10" * (images // 2)
    return [
        record("cls", 0, plain, "cub", **settings) | {"paper": 84.5},
        record("spc", 0, spc[:images], "cub", **settings) | {"paper": figure},
    ]


@pytest.mark.parametrize(
    "change, said",
    [
        ({"epochs": 1}, "epochs 1"),
        ({"image_size": 64}, "image\\_size 64"),
        ({"weights": "none"}, "weights none"),
        ({"signs": "sum"}, "signs sum (in some rows)"),
        ({"images": 1388}, "only 1,388 scored photos of cub"),
    ],
)
def test_another_recipe_is_named_and_passes_no_verdict_on_the_paper(change, said):
    assert "paper inside" not in rows(on_cub(**change))[1]
    text = Path("r.md").read_text("utf-8")
    assert text.startswith(f"Unlike the paper's, these runs have {said}.") and "| +2.24 |" in text


def test_a_record_that_names_no_rule_for_signs_had_every_sign_fixed():
    old = record("spc", 0, "10")
    del old["settings"]["signs"]
    assert [row["model"] for row in rows([old, record("spc", 0, "10")])] == ["spc signs=sum", "spc"]


def picture(runs):
    return report_picture.draw([report._row(cell) for cell in report._cells(runs)])


def test_joined_records_of_two_versions_of_the_code_are_marked():
    runs = [record("cls", 0, "10") | {"code": "a"}, record("spc", 0, "10") | {"code": "b"}]
    assert [row["other code"] for row in rows(runs)] == ["False", "True"]


def test_one_layer_is_drawn_as_differences_and_several_by_layer():
    found = rows(on_cub())[1]
    (axis,) = picture(on_cub()).axes
    (bar,) = axis.collections[0].get_segments()
    ends = [float(found[f"minus cls {end}"]) for end in ("low", "high")]
    assert bar[:, 0] == pytest.approx(ends, abs=1e-3)
    assert list(axis.lines[0].get_xdata()) == [0, 0] and list(axis.lines[-1].get_xdata()) == [2.24]
    layers = [record("cls", 0, "10"), *(record("spc", 0, "10", layer=n) for n in (9, 10))]
    assert list(picture(layers).axes[0].get_xticks()) == [9, 10]


def test_a_reports_work_grows_in_proportion_to_its_runs():
    def comparisons(rates):
        grid = [record(v, 0, "10", lr=lr) for lr in range(rates) for v in ("cls", "spc", "mean")]
        with patch.object(report._Cell, "differences", autospec=True, return_value=set()) as seen:
            report.markdown(grid)
        return seen.call_count

    assert comparisons(30) == 10 * comparisons(3) > 0


def test_a_pair_that_is_compared_both_ways_counts_once():
    both = [record("mean", 0, "1" * 20), record("spc", 0, "0" * 19 + "1")]
    found = rows([each | {"baseline": True} for each in both])
    assert (found[0]["minus spc"], found[1]["minus mean"]) == ("95.0", "-95.0")
    assert "1 of 1 exclude zero" in (text := Path("r.md").read_text("utf-8"))
    assert "other images" not in text


@pytest.mark.filterwarnings("error:constrained_layout")
def test_a_large_grid_leaves_room_for_its_plots():
    assert len(rows([record("cls", 0, "10", epochs=n) for n in range(1, 65)])) == 64


def test_a_users_text_stays_text():
    name = "=a|b*$\\oops$<i>"
    assert rows([record("cls", 0, "10", name)])[0]["dataset"] == "'" + name
    assert r"| =a\|b\*\$\\oops\$\<i\> (2 test) |" in Path("r.md").read_text("utf-8")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "docs" / "results").glob("*.jsonl")), ids=lambda p: p.stem
)
def test_the_published_tables_follow_from_their_runs(path):
    report.main([shutil.copy(path, ".")])
    assert Path(f"{path.stem}.md").read_text("utf-8") == path.with_suffix(".md").read_text("utf-8")


def test_another_file_is_refused():
    Path("metrics.jsonl").write_text('{"epoch": 1}\n')
    assert "metrics.jsonl" in fails(report.main, "metrics.jsonl")


def test_two_seeds_give_no_impossible_interval():
    plain = [record("cls", seed, "0" * 200) for seed in (0, 1)]
    found = rows(
        [*plain, record("spc", 0, "1" * 180 + "0" * 20), record("spc", 1, "1" * 60 + "0" * 140)]
    )
    assert (found[1]["minus cls low"], found[1]["minus cls high"]) == ("-100.0", "100.0")


def test_runs_that_were_typed_by_hand_are_paired(photos, capsys):
    scores = {
        (variant, seed): run(photos, f"{variant}{seed}", variant=variant, lr=lr, seed=seed)["top1"]
        for variant, lr in (("cls", 0.001), ("spc", 0.03))
        for seed in (0, 1)
    }
    capsys.readouterr()
    report.main(["cls0", "cls1", "spc1", "spc0"])
    header, _, plain, spc = capsys.readouterr().out.splitlines()[2:6]
    lead = sum(scores["spc", seed] - scores["cls", seed] for seed in (0, 1)) / 2
    assert "Minus cls lr=0.001" in header and "| cls lr=0.001 |  | 2 |" in plain
    assert "| spc " in spc and " lr=0.03 | 2 | 2 |" in spc and f"{lead:+.2f} [" in spc
    assert "seed" in fails(report.main, "cls0", "cls0")
    assert "photos" in fails(report.main, "cls0", "photos")


def test_skipped_batches_show(photos, monkeypatch, capsys):
    step, factors = train.step, iter([1, 1, 1, math.nan, 1, 1])
    monkeypatch.setattr(train, "step", lambda learner, x, y: step(learner, next(factors) * x, y))
    run(photos, "run")
    report.main(["run"])
    assert "| 1, 1 batches skipped |" in capsys.readouterr().out


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: [line.replace(",", ";").replace(";0.", ";0,") for line in lines],
        lambda lines: [*lines, "Total,,,,7", ",,,,"],
        lambda lines: [lines[0], *sorted(lines[1:], reverse=True)],
    ],
)
def test_predictions_that_a_spreadsheet_has_saved_give_the_same_record(checkpoint, save):
    before, path = records.results(Path("run")), Path("run/predictions.csv")
    path.write_text("\r\n".join(save(path.read_text().splitlines())), "utf-8-sig")
    assert records.results(Path("run")) == before


@pytest.mark.parametrize(
    "save, cause",
    [
        (lambda text: (text + "Total,3,3,1,1").encode(), "edited"),
        (lambda text: text.rpartition("wren/")[0].encode(), "edited"),
        (lambda text: ("My run\n" + text).encode(), "first line"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: b"", "first line"),
    ],
)
def test_predictions_that_have_changed_are_refused_and_can_be_written_again(
    checkpoint, save, cause
):
    before, path = records.results(Path("run")), Path("run/predictions.csv")
    path.write_bytes(save(path.read_text()))
    assert cause in fails(report.main, "run")
    train.main(["--out", "run", "--resume"])
    assert records.results(Path("run")) == before


def test_a_finished_run_that_scores_otherwise_on_another_device_is_still_reported(checkpoint):
    saved = torch.load(checkpoint)
    saved["history"][-1]["top1"] = 0.0 if (top1 := saved["history"][-1]["top1"]) else 100.0
    torch.save(saved, checkpoint)
    train.main(["--out", "run", "--resume"])
    assert records.results(Path("run"))["curve"][-1] == round(top1, 2)
