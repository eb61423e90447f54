import csv
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import yaml
from conftest import RECIPE, ROOT, birds, fails, noise_photos, parse, run

import evaluate
import train
from experiments import heatmaps, tables
from support.shapes import draw_shape
from svdvit import POOLINGS, SPC
from workflow import defaults, runs


def expand(name, seeds=None, **overrides):
    return tables.expand(str(ROOT / "configs" / name), seeds, overrides)


def write_grid(photos, **keys):
    Path("grid.yaml").write_text(yaml.safe_dump({**RECIPE, "dataset": str(photos), **keys}))


@pytest.fixture
def started(monkeypatch):
    """Runs train.py's commands in this process, and lists them."""
    commands = []

    def in_process(words, log_path):
        commands.append(words)
        try:
            train.main(words)
        except SystemExit as stop:
            return f"exit status 1: {stop.code}"

    monkeypatch.setattr(tables, "_train", in_process)
    return commands


def after_the_first_run(monkeypatch, action):
    inner, actions = tables._train, [action]

    def then(*arguments):
        result = inner(*arguments)
        while actions:
            actions.pop()()
        return result

    monkeypatch.setattr(tables, "_train", then)


def test_the_papers_grids():
    one, two, controls = (expand(f"{name}.yaml") for name in ("table1", "table2", "controls"))
    assert (len(one), len(two), len(controls)) == (15, 70, 50)
    assert all(run.values["signs"] == "first" and run.marks["paper"] for run in one + two)
    assert {run.values["weights"] for run in one + two + controls} == {"augreg"}
    assert (
        len({run.name for run in two} & {run.name for run in controls}) == 20
    )  # cls and spc run once.
    three_seeds = {run.name: run.marks for run in expand("table1.yaml", ["0", "1", "2"])}
    headline = {run.name: run.marks for run in expand("headline.yaml")}
    published = {name: marks for name, marks in headline.items() if marks["paper"]}
    assert (len(three_seeds), len(headline), len(published)) == (45, 12, 6)
    assert published.items() <= three_seeds.items()


def test_the_figures_are_the_papers(real_data):
    path = real_data.parent / "paper" / "svd-vit.txt"
    if not path.exists():
        pytest.skip("the paper's text is not beside the test data")
    text = path.read_text("utf-8")
    first = text[text.index("ViT (CLS=1)\t") : text.index("4 Experiments")]
    assert [run.marks["paper"] for run in expand("table1.yaml")] == [
        float(x) for x in re.findall(r"\t(\d\d\.\d\d)\t", first)
    ]

    second = text[text.index("ViT\tCLS=1") : text.index("We evaluate our method on CIFAR")]
    models = [
        ("cls", None),
        ("cls8", None),
        *(
            (variant, layer)
            for variant in ("spc", "spc+ssva", "spc+idrsvd", "spc+ssva+idrsvd")
            for layer in (9, 10, 11)
        ),
    ]
    cells = [(d, *m) for m in models for d in ("cub", "aircraft", "cars", "food101", "cifar100")]
    ours = {
        (r.values["dataset"], r.values["variant"], r.identity.get("layer")): r.marks["paper"]
        for r in expand("table2.yaml")
    }
    assert ours == dict(zip(cells, map(float, re.findall(r"\d\d\.\d\d", second)), strict=True))


def test_an_override_keeps_only_the_figures_that_still_apply():
    grid = expand("table2.yaml", dataset="cars", layer=10)
    assert [run.marks["paper"] for run in grid] == [89.03, 88.60, 88.31, 89.40, 88.22, 89.85]
    assert not any(run.marks["paper"] for run in expand("table1.yaml", dataset="shapes"))


def test_several_values_of_a_flag_pick_columns(capsys):
    tables.main(["configs/table2.yaml", "--dataset", "cub", "aircraft", "--dry-run"])
    found = [parse(shlex.split(line)[2:]).dataset for line in capsys.readouterr().out.splitlines()]
    assert sorted(found) == ["aircraft"] * 14 + ["cub"] * 14
    grid = expand("table2.yaml", dataset=["aircraft", "cub"], layer=11)
    assert {r.marks["paper"] for r in grid if r.values["variant"] == "spc"} == {86.74, 80.68}


def test_a_missing_data_set_stops_a_grid_before_its_first_run(photos, started, capsys):
    write_grid(photos, dataset=[str(photos), "cars"], seeds=[0, 1])
    assert "--dataset" in fails(tables.main, "grid.yaml") and not started
    tables.main(["grid.yaml", "--dataset", str(photos)])
    first, second = re.findall(r"run \d of 2.*", capsys.readouterr().err)
    assert "left:" not in first and re.search(r"about \d\d:\d\d left:", second)


def test_redo_repeats_one_variant_and_keeps_the_rest(photos, started, monkeypatch):
    write_grid(photos, variant=["cls", "mean"])
    tables.main(["grid.yaml"])
    monkeypatch.setattr("workflow.runs.code_hash", lambda: "edited")
    assert "--redo VARIANT" in fails(tables.main, "grid.yaml")
    assert "no variant" in fails(tables.main, "grid.yaml", "--redo", "maen")
    tables.main(["grid.yaml", "--redo", "mean"])
    assert len(started) == 3 and "mean" in started[-1]
    models = re.findall(r"test\) \| (\S+)", Path("runs/grids/grid.md").read_text("utf-8"))
    assert models == ["cls‡", "mean"]
    draw_shape(999)[0].save(photos / "tern" / "3.png")  # That is no edit to one variant.
    assert "the photos" in fails(tables.main, "grid.yaml", "--redo", "mean")


@pytest.mark.parametrize("maker", [partial(SPC), lambda c: SPC(c), type("Mine", (SPC,), {})])
def test_a_variant_that_declares_no_options_may_read_any(maker, monkeypatch):
    monkeypatch.setitem(POOLINGS, "mine", maker)
    Path("grid.yaml").write_text("variant: [mean, mine]\npatch_share: [0.25, 0.5]")
    assert [run.values["variant"] for run in tables.expand("grid.yaml", None, {})] == [
        "mean",
        "mine",
        "mine",
    ]


def test_a_dry_run_prints_commands_and_nothing_else(capsys, tmp_path):
    tables.main(
        [
            "configs/table1.yaml",
            "--dry-run",
            "--seeds",
            "0",
            "1",
            "--epochs",
            "3",
            "--data-dir",
            "my $data; here",
        ]
    )
    grid = [parse(shlex.split(line)[2:]) for line in capsys.readouterr().out.splitlines()]
    assert len({run.out for run in grid}) == len(grid) == 30 and not list(tmp_path.iterdir())
    assert {(run.epochs, run.data_dir) for run in grid} == {(3, "my $data; here")}


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"epoch": 1}, "no setting"),
        ({"layer": 13}, "layer 13"),
        ({"runs": "cls"}, "runs must"),
        ({"paper": [1, 2]}, "2 paper"),
        (dict.fromkeys(["lr", "epochs", "rank"], [*range(1, 999)]), "more than 10,000 runs"),
    ],
)
def test_a_bad_grid(photos, keys, cause):
    write_grid(photos, **keys)
    assert cause in fails(tables.main, "grid.yaml")


def test_failures_are_shown_and_finished_runs_skipped(photos, started):
    write_grid(photos, runs=[{"variant": "spc", "layer": [9, 1]}, {"variant": "cls"}])
    assert "some runs failed" in fails(tables.main, "grid.yaml", "--seeds", 0, 1)
    report = Path("runs/grids/grid.md").read_text("utf-8")
    assert "0 of 2, 2 failed" in report and "layer 9" in report
    rows = list(csv.DictReader(Path("runs/grids/grid.csv").read_text().splitlines()))
    assert [(row["finished"], bool(row["minus cls"])) for row in rows] == [
        ("0", False),
        ("2", True),
        ("2", False),
    ]
    assert len(started) == 6

    fails(tables.main, "grid.yaml", "--seeds", 0, 1)
    assert len(started) == 8
    fails(tables.main, "grid.yaml", "--lr", 0.01)  # Other settings are other runs.
    assert len(started) == 11


def test_finished_runs_are_counted_and_only_reused_on_the_same_photos(photos, started, capsys):
    write_grid(photos, seeds=[0, 1], epochs=3, eval_every=2)
    tables.main(["grid.yaml"])
    tables.main(["grid.yaml"])
    assert "Reusing 2 of 2 runs" in capsys.readouterr().err and len(started) == 2
    draw_shape(999)[0].save(photos / "tern" / "3.png")
    assert "1 changed, such as tern/3.png" in fails(tables.main, "grid.yaml")
    assert "--redo-older" in fails(tables.main, "grid.yaml", "--report-only")


@pytest.mark.parametrize("change", ["the weights", "the code", "epochs was 9 and is now 2"])
def test_a_grid_stops_at_runs_from_before_a_change(
    checkpoint, photos, started, monkeypatch, change
):
    write_grid(photos, weights=str(checkpoint))
    tables.main(["grid.yaml"])
    (folder,) = Path("runs/grids").glob("*seed0")
    if change == "the weights":
        shutil.copy(run(photos, "other", seed=1)["out"] + "/ckpt.pt", checkpoint)
    elif change == "the code":
        monkeypatch.setattr("workflow.runs.code_hash", lambda: "another")
    else:
        (folder / "config.yaml").write_text(
            (folder / "config.yaml").read_text().replace("\nepochs: 2", "\nepochs: 9")
        )
    for more in ["--seeds", 0, 1], ["--report-only"]:
        message = fails(tables.main, "grid.yaml", *more)
        assert re.search(f"{re.escape(str(folder))}.*{change}.*--reuse-older", message)
        assert len(started) == 1
    tables.main(["grid.yaml", "--seeds", "0", "1", "--reuse-older"])
    assert len(started) == 2
    tables.main(["grid.yaml", "--seeds", "0", "1", "--redo-older"])
    assert len(started) == 3 and len(list(Path("runs/grids/older").glob("*/metrics.jsonl"))) == 1


def test_a_finished_report_is_never_replaced_by_an_unfinished_one(photos, started, capsys):
    write_grid(photos)
    tables.main(["grid.yaml", "--report-dir", "docs"])
    before = {path: path.read_bytes() for path in Path("docs").iterdir()}
    tables.main(["grid.yaml", "--report-dir", "docs", "--report-only", "--out", "wrong"])
    assert "grid.jsonl" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("docs").iterdir()} == before


def test_a_recipe_lies_beneath_the_grids_own_keys(capsys):
    tables.main(["configs/table2.yaml", "--config", "configs/sgd.yaml", "--dry-run"])
    grid = [parse(shlex.split(line)[2:]) for line in capsys.readouterr().out.splitlines()]
    assert len(grid) == 70 and {run.optimizer for run in grid} == {"sgd"}


@pytest.mark.parametrize("freeze", [0, 3])
def test_variants_from_an_earlier_run_are_compared_each_at_its_own_rate(photos, started, freeze):
    run(photos, "first", variant="subspace")
    keys = {"weights": "first/ckpt.pt", "dataset": "photos", "freeze": freeze, "min_steps": 0}
    Path("grid.yaml").write_text(yaml.safe_dump(keys | {"variant": ["cls", "spc", "subspace"]}))
    tables.main(["grid.yaml"])
    rows = list(csv.DictReader(Path("runs/grids/grid.csv").read_text().splitlines()))
    assert [row["model"].split()[0] for row in rows] == ["cls", "spc", "subspace"]
    assert [bool(row["minus cls"]) for row in rows] == [False, True, True]
    assert not any("lr" in row["model"] for row in rows)


def test_a_record_keeps_the_last_training_loss(photos, started):
    write_grid(photos, variant="cls", epochs=2)
    tables.main(["grid.yaml"])
    (metrics,) = Path("runs/grids").glob("*/metrics.jsonl")
    first, last = (json.loads(line)["loss"] for line in metrics.read_text().splitlines())
    assert json.loads(Path("runs/grids/grid.jsonl").read_text())["loss"] == last != first


def test_models_that_are_tuned_apart_can_be_compared(photos, started, capsys):
    lines = [{"variant": "cls"}, {"variant": "mean", "lr": 0.1, "baseline": True}]
    write_grid(photos, compare=["dataset"], runs=[*lines, {"variant": "subspace", "lr": 0.2}])
    tables.main(["grid.yaml"])
    last = list(csv.DictReader(Path("runs/grids/grid.csv").read_text().splitlines()))[-1]
    assert last["model"] == "subspace iterations=1" and last["minus cls"] and last["minus mean"]


def test_a_broken_run_is_resumed(photos, started, monkeypatch, capsys):
    write_grid(photos)
    with monkeypatch.context() as patch:
        patch.setattr("workflow.runs.Journal.report_epoch", lambda *_: sys.exit("error: killed"))
        fails(tables.main, "grid.yaml")
    capsys.readouterr()
    tables.main(["grid.yaml", "--keep-checkpoints"])
    assert re.findall(r"epoch \d(?=/)", capsys.readouterr().err) == ["epoch 2"]
    assert len(list(Path("runs").rglob("ckpt.pt"))) == 1


def test_a_slurm_array_takes_each_run_once(photos, started, monkeypatch, capsys):
    write_grid(photos, seeds=[0, 1, 2])
    tables.main(["grid.yaml", "--report-only"])
    assert "not run" in capsys.readouterr().out and not started
    for task, done in (7, 1), (5, 3):
        for name, value in {"ID": task, "MIN": 5, "STEP": 2, "COUNT": 2}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        tables.main(["grid.yaml"])
        assert len(started) == done
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "11")
    assert "gaps" in fails(tables.main, "grid.yaml")


@pytest.mark.slow
def test_two_processes_under_torchrun_share_a_grid_and_a_cache(photos):
    write_grid(photos, freeze=2, augment=False, runs=[{"variant": ["cls", "spc"]}, {"layer": 9}])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            "-m",
            "experiments.tables",
            "grid.yaml",
        ],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"run (\d of \d)", result.stderr)) == ["1 of 1", "1 of 2", "2 of 2"]
    records = map(json.loads, Path("runs/grids/grid.jsonl").read_text().splitlines())
    assert [("correct" in r, "failure" in r) for r in records] == [(True, False)] * 2 + [
        (False, True)
    ]
    assert len(list(Path("cache").glob("*/probe"))) == 1


def test_a_grid_names_the_variant_that_a_checkpoint_hands_down(photos):
    run(photos, "first", variant="subspace")
    Path("grid.yaml").write_text("weights: first/ckpt.pt")
    assert tables.expand("grid.yaml", None, {})[0].identity["variant"] == "subspace"


def test_a_null_beats_the_recipe():
    Path("grid.yaml").write_text("config: configs/laptop.yaml\nhead_lr: [null, 0.5]")
    assert [parse(run.flags(Path())).head_lr for run in tables.expand("grid.yaml", None, {})] == [
        None,
        0.5,
    ]


def test_an_option_that_a_variant_ignores_is_no_change(photos, started):
    write_grid(photos, variant="cls")
    tables.main(["grid.yaml", "--signs", "solver"])
    tables.main(["grid.yaml"])
    assert len(started) == 1


def test_settings_that_only_auto_would_change_are_separate_runs():
    Path("grid.yaml").write_text(
        "variant: auto\nruns: [{}, {label_smoothing: 0}, {whitened_share: 1}]"
    )
    assert len(tables.expand("grid.yaml", None, {})) == 3


def test_the_small_study_is_the_papers_recipe_at_a_quarter_of_its_size():
    grid = expand("small.yaml")
    order = [(run.values["seed"], run.values["variant"]) for run in grid]
    assert order[:4] == [(0, "cls"), (0, "spc"), (0, "mean"), (1, "cls")] and len(grid) == 13
    changed = {"weights": "augreg-small", "first_classes": 50, "batch_size": 32}
    assert grid[1].identity == changed | {
        "dataset": "cub",
        "variant": "spc",
        "layer": 11,
        "signs": "first",
    }


def test_a_figure_of_the_paper_belongs_to_its_own_layer():
    assert {run.marks["paper"] for run in expand("headline.yaml", layer=9)} == {84.5, None}
    assert {run.marks["paper"] for run in expand("headline.yaml", layer=11)} == {84.5, 86.74, None}


def test_an_edit_stops_a_grid_before_its_next_run(photos, started, monkeypatch):
    write_grid(photos, seeds=[0, 1])
    after_the_first_run(monkeypatch, lambda: monkeypatch.setattr(runs, "code_hash", lambda: "new"))
    assert "edited" in fails(tables.main, "grid.yaml") and len(started) == 1


def test_the_codes_hash_follows_an_edit_within_one_process(monkeypatch):
    monkeypatch.setattr("support.flags.HOME", Path())
    Path("svdvit.py").write_text("before")
    before = runs.code_hash()
    Path("svdvit.py").write_text("after")
    assert runs.code_hash() != before


def test_a_run_with_no_checkpoint_starts_afresh_with_todays_defaults(photos, started, monkeypatch):
    write_grid(photos)
    with monkeypatch.context() as patch:
        patch.setattr(train, "step", lambda *_: sys.exit("error: killed"))
        patch.setitem(defaults.PAPER, "momentum", 0.5)
        patch.setitem(tables.records.UNSTATED, "momentum", 0.5)
        fails(tables.main, "grid.yaml")
    tables.main(["grid.yaml"])
    (folder,) = Path("runs/grids").glob("*seed0")
    assert runs.settings_in(folder)["momentum"] == 0.9


def test_a_run_that_another_grid_has_just_finished_is_reused(photos, started, monkeypatch):
    write_grid(photos, seeds=[0, 1])
    after_the_first_run(monkeypatch, lambda: tables.main(["grid.yaml", "--seeds", "1"]))
    tables.main(["grid.yaml"])
    assert [parse(words).seed for words in started] == [0, 1]


def test_the_first_seeds_checkpoints_are_kept_and_the_others_explained(photos, started):
    write_grid(photos, seeds=[3, 1], variant=["cls", "spc"])
    tables.main(["grid.yaml"])
    assert [path.parent.name[-5:] for path in Path("runs").rglob("ckpt.pt")] == ["seed3"] * 2
    path = next(Path("runs/grids").glob("*seed1")) / "ckpt.pt"
    assert "--keep-checkpoints" in fails(evaluate.main, path)
    assert "--keep-checkpoints" in fails(heatmaps.main, "shapes/1", "--checkpoint", path, "--out=a")


def test_a_grid_goes_on_after_its_project_has_moved(started, monkeypatch):
    birds("old/data/car_data/train", "old/data/car_data/test")
    monkeypatch.chdir("old")
    write_grid("cars")
    with monkeypatch.context() as patch:
        patch.setattr("workflow.runs.Journal.report_epoch", lambda *_: sys.exit("error: killed"))
        fails(tables.main, "grid.yaml")
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("old").rename("new"))
    tables.main(["grid.yaml"])
    assert "correct" in json.loads(Path("runs/grids/grid.jsonl").read_text())


def test_a_grids_models_are_scored_on_other_photos(photos, started, capsys):
    for name in "gull", "tern":
        noise_photos(f"twins/train/{name}", f"twins/test/{name}/own", f"twins/test/{name}/swapped")
    write_grid(photos, variant=["cls", "spc"])
    tables.main(["grid.yaml", "--score-on", "twins"])
    assert capsys.readouterr().out.count("| twins (40 test) |") == 2
    last = json.loads(Path("runs/grids/grid-twins.jsonl").read_text().splitlines()[-1])
    evaluate.main([str(next(Path("runs/grids").glob("photos-spc*"))), "--dataset=twins", "--json"])
    assert last["correct"].count("1") == round(json.loads(capsys.readouterr().out)["top1"] * 0.4)
    assert ["gull/swapped", 10] in last["groups"]


def stand_in_for_train(monkeypatch, code):
    Path("child.py").write_text(code)
    monkeypatch.setattr(train, "__file__", "child.py")


def test_a_grid_shows_the_epochs_and_says_that_a_run_was_killed(photos, monkeypatch, capsys):
    lines = "print('noise'); print('epoch 2/15: loss 1.59', flush=True)"
    stand_in_for_train(monkeypatch, f"import os; {lines}; os.kill(os.getpid(), 9)")
    write_grid(photos)
    for _ in range(2):
        fails(tables.main, "grid.yaml")
    out, said = capsys.readouterr()
    assert "epoch 2/15" in said and "noise" not in said
    assert "killed by signal 9" in out and "epoch 2/15" not in out
    assert next(Path("runs").rglob("log.txt")).read_text().count("noise") == 2


def test_a_failed_run_gives_its_last_line(monkeypatch):
    stand_in_for_train(monkeypatch, "print('noise', flush=True); exit('error: why')")
    assert tables._train([], Path("log.txt")) == "exit status 1: error: why"


@pytest.mark.slow
def test_stopping_a_grid_stops_its_run(photos):
    write_grid(photos, epochs=100_000)
    command = [sys.executable, "-m", "experiments.tables", "grid.yaml"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as grid:
        assert any("epoch 1/" in line for line in grid.stderr)
        grid.send_signal(signal.SIGTERM)
        assert "same command goes on" in grid.stderr.read()
    (metrics,) = Path("runs").rglob("metrics.jsonl")
    before = metrics.read_text()
    time.sleep(1)
    assert metrics.read_text() == before
