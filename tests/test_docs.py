import argparse
import codeop
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
import torch
from conftest import ROOT, python_blocks, run

import evaluate
from experiments import pictures, tutorial
from experiments.intervals import mean_interval
from support import flags
from train import Settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / name).read_text("utf-8")


def test_the_tutorial_runs_and_shows_what_its_code_gives(real_weights, tmp_path):
    command = [sys.executable, "-m", "experiments.tutorial", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    page = read("docs/tutorial.md")
    drawn = {path.name for path in (tmp_path / "tutorial").iterdir()}
    assert drawn == set(re.findall(r"\(tutorial/(.*?)\)", page)) and len(drawn) >= 10

    def figures(text):
        return [float(x) for x in re.findall(r"\d+\.?\d*", text)]

    again = tutorial.BLOCK.findall((tmp_path / "tutorial.md").read_text("utf-8"))
    for (_, shown), (_, printed) in zip(tutorial.BLOCK.findall(page), again, strict=True):
        assert "False" not in printed
        for now, before in zip(printed.splitlines(), shown.splitlines(), strict=True):
            assert figures(now) == pytest.approx(figures(before), rel=0.05, abs=0.05), before


def paste(block):
    """Compile a block a line at a time, as the interactive prompt does."""
    pending = []
    for line in [*block.splitlines(), ""]:
        pending.append(line)
        if codeop.compile_command("\n".join(pending)):
            pending = []
    assert not pending


@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/python.md"])
def test_every_block_can_be_pasted_at_the_prompt(page):
    for block, _ in tutorial.BLOCK.findall(read(page)):
        if not block.startswith("class TopK"):  # That one goes into svdvit.py.
            paste(block)
    with pytest.raises(SyntaxError):
        paste("for i in []:\n    pass\nprint()")


def parse_only(command, monkeypatch):
    """Start a command, and stop it once its flags have been accepted."""
    module, *words = shlex.split(re.sub(r"[][]|\.\.\.| #.*", "", command))

    def stop_after(parse):
        def stopping(parser, *arguments, **options):
            monkeypatch.undo()
            parsed = parse(parser, *arguments, **options)
            if isinstance(parsed, tuple):  # What is left goes to train.py.
                flags.parser(Settings, "+").parse_args(parsed[1])
            raise StopIteration

        return stopping

    main = importlib.import_module(module.removesuffix(".py")).main
    for name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
        monkeypatch.setattr(
            argparse.ArgumentParser, name, stop_after(getattr(argparse.ArgumentParser, name))
        )
    with pytest.raises(StopIteration):
        main(words)


PROGRAM = r"(?:train|evaluate|weights_convert)\.py|experiments\.\w+|docs\.\S+\w"
COMMAND = rf'python (?:-m )?({PROGRAM})( (?!--help)[^`&"\n]*)'


@pytest.mark.parametrize(
    "command",
    sorted({"".join(found) for page in PAGES for found in re.findall(COMMAND, read(page))}),
)
def test_every_command_in_the_docs_is_understood(command, monkeypatch):
    parse_only(command, monkeypatch)
    for path in re.findall(r"(?:configs|docs)/[a-z\d/-]+\.(?:yaml|jpg)", command):
        assert (ROOT / path).exists()


def test_a_notebook_shows_each_figure_inline(monkeypatch):
    monkeypatch.setattr("builtins.display", (shown := []).append, raising=False)
    pictures.plot("line", {"a": torch.ones(3)}, "x", "y")
    assert [picture._repr_png_()[:4] for picture in shown] == [b"\x89PNG"]


def test_the_page_on_python_agrees_with_evaluate(photos, capsys):
    run(photos, "runs/demo")
    shutil.copy(ROOT / "docs" / "cat.jpg", "photo.jpg")
    exec(python_blocks("docs/python.md"), names := {})
    evaluate.main(["runs/demo/ckpt.pt", "photo.jpg", "--json"])
    printed = capsys.readouterr().out.splitlines()
    (answer,) = json.loads(printed[-1])
    assert printed[0].split()[0] == answer["label"]
    assert names["probability"] == pytest.approx(answer["probability"], abs=2e-3)
    assert (names["features"].shape, names["pooled"].shape) == ((1, 24), (2, 64))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_setting_is_documented():
    page = read("docs/settings.md")
    assert [field.name for field in fields(Settings) if f"`{field.name}`" not in page] == []


def records(study):
    return map(json.loads, read(f"docs/results/{study}.jsonl").splitlines())


def answers(study, weights):
    """For each variant, whether each run got each photo right, in percent: (seeds, photos)."""
    found = {}
    for record in records(study):
        if record["settings"]["weights"] == weights:
            correct = [100.0 * int(digit) for digit in record["correct"]]
            found.setdefault(record["settings"]["variant"], []).append(correct)
    return {variant: np.array(seeds) for variant, seeds in found.items()}


def difference(ours, control):
    if ours is control:
        return ""
    mean, half = mean_interval(list(ours - control))
    return f"{mean:+.1f} [{mean - half:+.1f}, {mean + half:+.1f}]".replace("-", "−")


@pytest.mark.parametrize(
    ("study", "weights", "page"),
    [
        ("cars", "dinov2-small", "docs/results.md"),
        ("cars-spc", "augreg", "docs/results.md"),
        ("cifar-spc", "augreg", "docs/results.md"),
        ("paper-recipe", "augreg", "docs/results.md"),
    ],
)
def test_the_headline_tables_are_those_of_the_runs(study, weights, page):
    text, runs = read(page), answers(study, weights)
    pattern = rf"^\|[^|]*results/{study}\.md\): `{weights}`.*\n(?:\|.*\n)+"
    (table,) = re.findall(pattern, text, re.MULTILINE)
    header, _, *rows = (
        [c.strip(" `") for c in line.split("|")[1:-1]] for line in table.splitlines()
    )
    controls = [title.removeprefix("Minus `") for title in header if title.startswith("Minus")]
    assert controls
    assert sorted(row[0] for row in rows) == sorted(runs)
    paper = {record["settings"]["variant"]: record["paper"] for record in records(study)}
    for variant, top1, *others in rows:
        expected = [difference(runs[variant], runs[control]) for control in controls]
        decimals = 1
        if header[-1] == "The paper":  # Ours then have as many digits as its figures.
            expected.append(f"{paper[variant]:.2f}" if paper[variant] else "")
            decimals = 2
        assert top1 == f"{runs[variant].mean():.{decimals}f}"
        assert others == expected


def test_the_figures_in_the_readmes_text_are_those_of_the_runs():
    text = " ".join(read("README.md").split())
    cifar = {variant: x.mean() for variant, x in answers("cifar-spc", "augreg").items()}
    cars = {variant: x.mean() for variant, x in answers("cars", "dinov2-small").items()}
    assert f"{cifar['spc']:.2f}% against {cifar['cls']:.2f}%" in text
    assert f"by {cars['whitened'] - cars['cls']:.1f} points" in text


def group_rows(study, dataset):
    """The rows of a study's table of groups. test_report.py checks that against its records."""
    table = next(
        block for block in read(f"docs/results/{study}.md").split("\n\n") if "Worst" in block
    )
    header, _, *rows = (cells(line) for line in table.replace("-", "−").splitlines())
    return {row[1]: dict(zip(header, row, strict=True)) for row in rows if row[0] == dataset}


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_the_readmes_table_is_that_of_the_runs():
    (table,) = re.findall(r"^\| \[Waterbirds.*\n.*\n((?:\|.*\n)+)", read("README.md"), re.MULTILINE)
    studies = ["waterbirds-spc"] * 2 + ["waterbirds"] * 3
    for line, study in zip(table.splitlines(), studies, strict=True):
        variant = cells(line)[1].split("`")[1]
        row = group_rows(study, "waterbirds")[variant]
        runs = [r["correct"] for r in records(study) if r["settings"]["variant"] == variant][:3]
        top1 = f"{100 * ''.join(runs).count('1') / (3 * 5794):.1f}"
        assert cells(line)[2:] == [top1, row["Worst group"].split()[0], row["Worst, minus cls"]]


def test_the_tables_of_waterbirds_groups_are_those_of_the_runs():
    pattern = r"^\| \[`(waterbirds(?:-spc)?)`.*\n.*\n((?:\|.*\n)+)"
    tables = re.findall(pattern, read("docs/results.md"), re.MULTILINE)
    for (study, table), dataset in zip(
        tables, ["waterbirds"] * 2 + ["waterbirds−200"], strict=True
    ):
        expected = [
            [
                f"`{variant}`",
                *(row[name].split()[0] for name in row if "/" in name),
                row["Worst, minus cls"],
            ]
            for variant, row in group_rows(study, dataset).items()
        ]
        assert [cells(line) for line in table.splitlines()] == expected
