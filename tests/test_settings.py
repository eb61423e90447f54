from dataclasses import asdict, dataclass, fields
from pathlib import Path

import pytest
from conftest import ROOT, fails, first_model, parse, run

import train
from support import flags
from support.flags import as_flags
from train import Settings
from workflow import starting


def test_the_defaults_are_the_papers_recipe():
    s = parse([])
    assert (s.epochs, s.batch_size, s.optimizer, s.warmup_epochs, s.lr) == (
        50,
        128,
        "adam",
        5,
        1e-4,
    )
    assert (s.rank, s.ssva_tokens, s.freeze, s.weights) == (8, 4, 0, "in21k")


def test_a_flag_beats_the_file_which_beats_the_default():
    s = parse(["--augment", "--config", "configs/laptop.yaml", "--lr", "0.5"])
    assert (s.augment, s.lr, s.freeze, s.rank) == (True, 0.5, 11, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_as_people_save_it(encoding, newline):
    lines = [
        "---",
        "lr: 1e-3  # peak",
        "batch-size: '010'",
        "augment: No",
        "dataset: cars",
        "out: no",
        "head_lr:",
        "data_dir: Möwen 2024",
    ]
    Path("a.yaml").write_bytes(newline.join(lines).encode(encoding))
    assert parse(["--config", "a.yaml"]) == Settings(
        lr=0.001, batch_size=10, augment=False, dataset="cars", out="no", data_dir="Möwen 2024"
    )


@pytest.mark.parametrize(
    "text, cause",
    [
        ("epoch: 3", "no setting 'epoch'. Did you mean epochs?"),
        ("lr: fast", "lr must be a number"),
        ("lr: .nan", "lr must be"),
        ("lr: inf", "lr must be"),
        ("epochs: 2.5", "whole number"),
        ("augment: maybe", "true or false"),
        ("dataset: [a, b]", "dataset must be text"),
        ("batch_size: 1\nbatch-size: 2", "set again on line 2"),
        ("lr: [", "not valid YAML"),
        ("- lr", "must hold lines"),
        ("", "must hold lines"),
        ("epochs:", "whole number"),
        pytest.param("#" * 1_000_001, "too large", id="huge"),
        pytest.param("epochs: " + "[" * 2000 + "]" * 2000, "20 levels", id="deep"),
        pytest.param("epochs: &a [*a]", "20 levels", id="loop"),
        pytest.param(
            "a0: &a0 [x, x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(15)),
            "aliases written out",
            id="aliases",
        ),
    ],
)
def test_bad_yaml(text, cause):
    Path("a.yaml").write_text(text)
    assert cause in fails(train.main, "--config", "a.yaml")


@pytest.mark.parametrize(
    "line, cause",
    [
        ("--layer 13", "layer 13"),
        ("--variant cls --layer 13", "layer 13"),
        ("--layer -1", "layer"),
        ("--image-size 230", "230 is not a multiple"),
        ("--config gone.yaml", "gone.yaml"),
        ("--weights gone.pt", "gone.pt"),
        ("--dataset birds", "birds is neither"),
        ("--freeze 13", "freeze"),
        ("--variant spc+idrsvd --stop-gradient", "ID-RSVD"),
        ("--rank 20 --sketch-size 16", "sketch_size"),
        ("--rank 200 --sketch-size 200", "rank 200"),
        ("--variant Auto", "attentive, auto, central"),
        ("--variant cls8 --freeze 11", "--freeze 0"),
        ("--lr 0", "lr"),
        ("--epochs 0", "epochs"),
        ("--val-fraction 1", "val_fraction"),
        ("--weights none --heads 5", "5 heads"),
        ("--weights dinov2-small --heads 12", "have heads 6, not 12"),
        ("--weights augreg --norm-eps 1e-12", "have norm_eps 1e-06"),
        ("--weights dinov2-small --image-size 128", "multiple of patch_size 14"),
        ("--image-size 16000", "at most 4,096"),
        ("--weights none --patch-size 1", "patches must be at most 16,384"),
        ("--weights none --dim 480000", "limit is 5,000,000,000"),
        ("--label-smoothing 1", "label_smoothing"),
        ("--logit-adjustment -1", "logit_adjustment"),
        ("--crop -0.1", "crop"),
        ("--min-crop 0", "min_crop"),
        ("--eval-every 0", "eval_every"),
        ("--heads 8", "in21k weights have heads 12"),
        ("--device tpu", "device"),
        ("--device cuda:99", "device"),
        ("--precision int8", "precision"),
        ("--colour red", "--colour"),
        ("--dataset shapes --num-classes 3", "expected 3 classes"),
    ],
)
def test_bad_flags_stop_before_any_work(line, cause, tmp_path):
    assert cause in fails(train.main, *line.split())
    assert not list(tmp_path.iterdir())


def test_flags_round_trip():
    s = Settings(dataset="-my 'photos'", augment=False, head_lr=1e-7, squared=True)
    assert Settings(**starting.read_flags(as_flags(asdict(s)))) == s


def test_help_explains_every_flag_with_its_default():
    helps = {action.dest: action.help for action in flags.parser(Settings)._actions}
    for name, default in ((field.name, field.default) for field in fields(Settings)):
        explanation, _, shown = helps[name].partition(" (default: ")
        assert len(explanation) > 10 and shown.startswith(
            "unset" if default is None else str(default)
        )


@pytest.mark.parametrize("name", ["demo", "laptop", "paper", "quick", "sgd"])
def test_the_recipes_are_valid(name):
    assert parse(
        ["--config", str(ROOT / "configs" / f"{name}.yaml"), "--dataset", "photos"]
    ).crop in (0, 1)


@pytest.mark.parametrize("variant", ["cls", "subspace"])
def test_the_quick_recipe_takes_other_variants(variant):
    s = parse(["--config", "configs/quick.yaml", "--variant", variant])
    assert (s.dim, s.heads, s.patch_size, s.norm_eps, s.freeze) == (384, 6, 14, 1e-6, s.depth)


def test_an_alias_of_a_value_still_works():
    Path("a.yaml").write_text("lr: &rate 0.5\nhead_lr: *rate")
    assert parse(["--config", "a.yaml"]).head_lr == 0.5


@dataclass(frozen=True, kw_only=True)
class Mine(Settings):
    silent: int = 3
    share: float = 0.5  # up to 100%


def test_a_field_needs_no_comment_to_become_a_flag():
    assert flags.parser(Mine).parse_args(["--silent", "4"]).silent == "4"
    assert "up to 100%" in flags.parser(Mine).format_help()


def test_help_starts_with_what_most_runs_need():
    groups = flags.parser(Settings)._action_groups[2:]
    assert len(groups) == 8 and len(groups[0]._group_actions) == 8
    assert {"dataset", "out"} <= {action.dest for action in groups[0]._group_actions}


def test_a_head_counts_toward_the_limit_on_parameters():
    with pytest.raises(ValueError, match="5,000,000,000.*head"):
        first_model(["--variant", "whitened"], classes=range(100_000))


def test_only_our_own_errors_lose_their_traceback(photos, monkeypatch):
    monkeypatch.setattr("svdvit.Block.forward", lambda *_, **__: int("a learner's slip"))
    with pytest.raises(ValueError, match="learner's slip"):
        run(photos, "run")
    monkeypatch.setattr("data.as_seen", lambda _: int("another slip"))
    with pytest.raises(ValueError, match="another slip"):
        run(photos, "other", cache=False)
