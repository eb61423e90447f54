from pathlib import Path

from conftest import fails, run

from experiments import curves
from svdvit import load_checkpoint


def test_the_curves_are_the_runs_history(photos):
    run(photos, "run", epochs=3, eval_every=2)
    history = load_checkpoint("run/ckpt.pt")[1]["history"]
    loss, accuracy = (
        axis.lines[0].get_xydata().tolist() for axis in curves._figure([Path("run")]).axes
    )
    assert loss == [[epoch["epoch"], epoch["loss"]] for epoch in history]
    assert accuracy == [[epoch["epoch"], epoch["top1"]] for epoch in history[1:]]
    curves.main(["run", "--out", "curves.png"])
    assert Path("curves.png").stat().st_size > 5000
    assert "no metrics.jsonl" in fails(curves.main, photos, "--out", "a.png")


def test_the_legend_has_short_names_and_lies_outside_the_curves(photos):
    folders = [
        Path(run(photos, "long" * 20 + name, variant=name)["out"]) for name in ("cls", "mean")
    ]
    (figure := curves._figure(folders)).savefig("curves.png")
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts] == ["cls, seed 0", "mean, seed 0"]
    assert not any(legend.get_window_extent().overlaps(axis.bbox) for axis in figure.axes)
