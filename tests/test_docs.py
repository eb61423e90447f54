import argparse
import codeop
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, python_blocks, run

import evaluate
from docs import excerpts
from experiments import pictures, tutorial
from support import flags
from train import Settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / name).read_text("utf-8")


def test_the_tutorial_runs_and_shows_what_its_code_gives(real_weights, tmp_path):
    command = [sys.executable, "-m", "experiments.tutorial", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    names = "tutorial.md", "tutorial-beyond.md"
    page = "".join(read(f"docs/{name}") for name in names)
    drawn = {path.name for path in (tmp_path / "tutorial").iterdir()}
    assert drawn == set(re.findall(r"\(tutorial/(.*?)\)", page)) and len(drawn) >= 10

    def figures(text):
        return [float(x) for x in re.findall(r"\d+\.?\d*", text)]

    again = tutorial.BLOCK.findall("".join((tmp_path / name).read_text("utf-8") for name in names))
    for (_, shown), (_, printed) in zip(tutorial.BLOCK.findall(page), again, strict=True):
        assert "False" not in printed
        for now, before in zip(printed.splitlines(), shown.splitlines(), strict=True):
            room = 20 if "this varies" in before else 0.05  # Those figures are percentages.
            assert figures(now) == pytest.approx(figures(before), rel=0.05, abs=room), before
    assert "their cosine is 1.000" in (tmp_path / "tutorial.md").read_text("utf-8")


def test_the_whole_model_fits_on_one_page():
    blocks = [code for code, _ in tutorial.BLOCK.findall(read("docs/tutorial.md"))]
    (whole,) = [code for code in blocks if "def svd_vit" in code]
    assert len(whole.splitlines()) <= 80


def paste(block):
    """Compile a block a line at a time, as the interactive prompt does."""
    pending = []
    for line in [*block.splitlines(), ""]:
        pending.append(line)
        if codeop.compile_command("\n".join(pending)):
            pending = []
    assert not pending


@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/tutorial-beyond.md", "docs/python.md"])
def test_every_block_can_be_pasted_at_the_prompt(page):
    for block, _ in tutorial.BLOCK.findall(read(page)):
        if not block.startswith("class Centred"):  # That one goes into svdvit.py.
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


def test_the_results_tables_are_excerpts_of_the_reports():
    assert excerpts.refreshed(read("docs/results.md")) == read("docs/results.md")


def test_the_manual_prepares_a_first_day_with_a_gpu():
    (line,) = re.findall(r"^sbatch .*", read("docs/grids.md"), re.MULTILINE)
    assert "--cpus-per-task" in line and "--mem" in line
    assert re.search(r"driver[^.]*580", read("docs/machines.md"))
