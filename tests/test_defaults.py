"""What a run gets when nothing says otherwise, and that it is good."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, ROOT, SMALL, as_json, first_model, parse, plan, run, weights_file
from PIL import Image, ImageDraw

import data
import train
from support.flags import as_flags
from svdvit import SPC, VARIANTS, Config, load_checkpoint, scale_pixels
from train import Settings
from workflow import defaults, token_cache

HEAD_ONLY = defaults.for_variant("cls", 11, 12, 12)
QUICK = ["--config", "configs/quick.yaml"]


def values(line, names):
    return [getattr(parse(line.split()), name) for name in names.split()]


@pytest.mark.parametrize("dataset", ["cub", "aircraft", "cars", "food101", "cifar100", "shapes"])
@pytest.mark.parametrize("variant", VARIANTS[:7])
def test_the_papers_data_and_variants_get_exactly_its_recipe(dataset, variant):
    expected = Settings(dataset=dataset, variant=variant)
    assert parse(["--dataset", dataset, "--variant", variant]) == expected


@pytest.mark.parametrize(
    "named",
    [
        "--config configs/quick.yaml",
        "--image-size 224",
        "--variant auto",
        "--freeze 12",
        "--weights dinov2-small",
        "--layer 11",
    ],
)
def test_naming_a_folders_default_changes_nothing(named):
    def choices(*more):
        s, start = plan(["--dataset", "photos", *more])
        given = [defaults.as_choice(start.given, variant) for variant in ("whitened", "cls")]
        return s, *(Settings(**defaults.merge(each, start.weights)) for each in given)

    _, wide, plain = bare = choices()
    assert choices(*named.split()) == bare
    assert wide == parse(["--dataset", "photos", "--variant=whitened", "--whitened-share=0.5"])
    assert plain == parse(["--dataset", "photos", "--variant", "cls"])


@pytest.mark.parametrize("named", ["--variant spc", "--layer 9", "--freeze 2", "--image-size 112"])
def test_no_flag_swaps_a_folders_recipe(named):
    assert values(f"--dataset photos {named}", "weights epochs") == ["dinov2-small", 10]


@pytest.mark.parametrize(
    "named", ["--config configs/laptop.yaml", "--config configs/paper.yaml", "--weights none"]
)
def test_a_folder_keeps_its_own_defaults_under_any_recipe(named):
    names = "dim crop augment logit_adjustment calibrate"
    assert values(f"--dataset photos {named}", names) == [768, 0, False, 1.5, True]
    undone = f"--dataset photos {named} --crop 0.5 --augment --logit-adjustment 0 --no-calibrate"
    assert values(undone, names) == [768, 0.5, True, 0, False]


def test_paper_yaml_is_the_papers_recipe():
    assert parse(["--config", "configs/paper.yaml"]) == Settings()


@pytest.mark.parametrize("dataset", ["cub", "photos"])
def test_freezing_past_the_pooling_is_the_same_run_as_freezing_up_to_it(dataset):
    past, up_to = (
        parse(f"--dataset {dataset} --variant spc --freeze {n}".split()) for n in (12, 11)
    )
    assert past == up_to and past.head_lr == 2e-3


@pytest.mark.parametrize("recipe", ["", "--config configs/laptop.yaml", "--warmup-epochs 8"])
def test_the_warm_up_has_no_jump(recipe):
    lengths = [parse(f"{recipe} --epochs {n}".split()).warmup_epochs for n in range(1, 60)]
    assert all(0 <= after - before <= 0.5 for before, after in pairwise(lengths))


def test_each_variant_gets_the_rate_that_suits_it():
    names, quick = "head_lr label_smoothing calibrate", " ".join(QUICK)
    assert values(f"{quick} --variant cls", names) == [HEAD_ONLY["head_lr"], 0, False]
    assert values(f"{quick} --variant subspace", names) == [2e-2, 0.3, True]
    assert values("--variant whitened", names + " stop_gradient") == [2e-2, 0.3, True, False]
    assert values(f"{quick} --head-lr 0.5 --label-smoothing 0", names) == [0.5, 0, False]


@pytest.mark.parametrize("variant", ["mean", "spc", "spc+ssva+idrsvd"])
def test_a_pooling_is_never_at_the_last_layer_unless_it_is_named(photos, variant):
    quick = f"{' '.join(QUICK)} --variant {variant}"
    assert values(quick, "layer freeze") == [11, 11]
    assert values(f"{quick} --layer 12", "layer freeze") == [12, 12]
    run(photos, "first", variant="whitened", layer=3, freeze=3, stop_gradient=True, min_steps=0)
    assert values(f"--weights first --variant {variant}", "layer freeze") == [2, 2]


def test_an_earlier_run_brings_its_recipe_but_not_its_data_seed_or_machine(photos):
    recipe = {"variant": "whitened", "freeze": 3, "crop": 0.7, "head_lr": 0.05, "min_steps": 9}
    run(photos, "first", **recipe, seed=5, split_seed=6, workers=0)
    s = parse(["--weights", "first", "--dataset", "cub"])
    assert vars(s).items() >= (recipe | {"epochs": 2, "lr": 3e-3, "augment": True}).items()
    assert (s.dataset, s.seed, s.split_seed, s.device, s.workers) == ("cub", 0, 0, "auto", None)
    assert values("--weights first --variant cls", "head_lr label_smoothing epochs") == [0.05, 0, 2]
    Path("mine.yaml").write_text("epochs: 7")
    names = "variant image_size freeze crop lr epochs stop_gradient"
    assert values("--weights first --config mine.yaml --dataset cub", names) == [
        "whitened",
        16,
        0,
        0.875,
        1e-4,
        7,
        False,
    ]


def test_a_new_variant_gets_its_own_rate_over_an_earlier_runs(checkpoint):
    assert values("--weights run --variant whitened", "head_lr label_smoothing") == [2e-2, 0.3]
    assert values("--weights run --variant cls --freeze 3", "head_lr freeze_norm") == [
        HEAD_ONLY["head_lr"],
        True,
    ]


@pytest.mark.parametrize("version", [3, 4, 5])
def test_what_the_variant_chose_for_an_earlier_run_is_chosen_afresh(photos, version):
    run(photos, "first", variant="whitened", freeze=3)
    saved = torch.load("first/ckpt.pt") | {"version": version}
    if version == 3:
        del saved["chosen"], saved["origin"]["command"]
    torch.save(saved, "first/ckpt.pt")
    names = "head_lr label_smoothing stop_gradient"
    assert values("--weights first", names) == [2e-2, 0.3, True]
    assert values("--weights first --freeze 0", names) == [2e-2, 0.3, False]
    assert values("--weights first --freeze 0 --variant spc", names) == [None, 0, False]


def test_a_small_folder_gets_its_steps(photos, monkeypatch):
    steps, step = [], train.step
    monkeypatch.setattr(train, "step", lambda *arguments: steps.append(1) or step(*arguments))
    run(photos, "run", min_steps=45)
    assert len(steps) == 46  # two epochs of 10 × 18 photos, in batches of 8


def test_a_readout_leans_on_cls_only_where_photos_are_few(photos):
    line = as_flags({**SMALL, "weights": "none", "variant": "whitened", "freeze": 3})
    for count, expected in (5, 0.25), (20, 1), (99, 1):
        assert parse(line).model_config(2, 2 * count).patch_weight == expected
    assert (
        first_model([*line, "--patch-weight", "0.5", "--enough-photos", "0"]).config.patch_weight
        == 0.5
    )


def long_photo(name, i):
    picture = Image.new("RGB", (256, 64), (110 + i,) * 3)
    picture.paste(name, (0, 0, 64, 64) if i % 2 else (192, 0, 256, 64))
    return picture


def arrow(name, i):
    picture, sign = Image.new("RGB", (64, 64), (200 + i,) * 3), 1 if name == "right" else -1
    ImageDraw.Draw(picture).polygon(
        [(32 - 24 * sign, 4), (32 + 24 * sign, 32), (32 - 24 * sign, 60)], "navy"
    )
    return picture


@pytest.mark.parametrize(
    "draw, classes, old",
    [(long_photo, ["red", "blue"], "--crop=0.875"), (arrow, ["left", "right"], "--augment")],
)
def test_no_crop_or_mirror_spoils_a_folders_labels(draw, classes, old):
    for name in classes:
        Path("set", name).mkdir(parents=True)
        for i in range(40):
            draw(name, i).save(f"set/{name}/{i}.png")
    recipe = {**SMALL, "weights": "none", "variant": "cls", "dataset": "set", "lr": 3e-3}
    line = as_flags(recipe | {"epochs": 15, "batch_size": 8, "find_versions": False})
    right, spoiled = (train.run([*line, *more]) for more in ([], [old]))
    losses = [load_checkpoint(each["out"])[1]["history"][-1]["loss"] for each in (right, spoiled)]
    assert right["top1"] == 100 and losses[0] < 0.2 and losses[1] > 0.5


def test_a_model_prepares_its_own_photos(photos):
    run(photos, "run", crop=0.6)
    expected = scale_pixels(data.Photos(data.load(str(photos))[0], 16, 0.6)[0, None][0])
    assert load_checkpoint("run")[0].preprocess(Image.open(photos / "gull/0.png")).equal(expected)


# ---- With real photos and weights ----


@pytest.fixture(scope="module")
def food(real_data, tmp_path_factory):
    """Makes a folder of Food-10 with so many training photos a class, and gives its flags."""
    weights_file("dinov2-small")
    cache = tmp_path_factory.mktemp("cache")

    def make(counts):
        folders = sorted((real_data / "food-101" / "images").iterdir())
        for folder, count in zip(folders, counts, strict=True):
            paths = sorted(folder.iterdir())
            for part, chosen in ("train", paths[:count]), ("test", paths[70:100]):
                Path("set", part, folder.name).mkdir(parents=True)
                for path in chosen:
                    shutil.copyfile(path, Path("set", part, folder.name, path.name))
        return ["--dataset", "set", "--cache-dir", str(cache)]

    return make


def logistic_regression(features, labels, classes):
    """With an L2 penalty of C = 1, solved to the end, as scikit-learn does by default."""
    head = torch.nn.Linear(features.shape[1], classes)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = (
            F.cross_entropy(head(features), labels, reduction="sum") + (head.weight**2).sum() / 2
        )
        value.backward()
        return value

    optimizer.step(loss)
    return head


def test_with_five_photos_a_class_it_is_never_the_worse_choice(food):
    line = food([5] * 10)
    bare, plain = train.run(line), train.run([*line, *QUICK, "--variant", "cls"])

    s, model = parse(line), first_model([*line, *QUICK, "--variant", "cls"]).eval()
    both = []
    for split in data.load("set"):
        cached = token_cache.cached_tokens(s, model, data.Photos(split, 224, 0), CPU)
        tokens = torch.stack([cached[i, None][0] for i in range(len(split))])
        both.append((tokens, model.norm(tokens[:, 0]).detach(), torch.tensor(split.labels)))
    (_, features, labels), (tokens, tested, truth) = both
    rival = (
        100 * (logistic_regression(features, labels, 10)(tested).argmax(1) == truth).float().mean()
    )
    assert min(bare["top1"], plain["top1"]) >= rival - 3

    with torch.no_grad():
        sure = load_checkpoint(bare["out"])[0].finish(tokens, 12).softmax(1).amax(1)
    assert abs(100 * sure.mean() - bare["top1"]) < 5


def test_uneven_classes_need_no_flag(food):
    line = food([70, 5] * 5)
    adjusted, plain = (
        train.run([*line, *more])["top1"] for more in ([], ["--logit-adjustment", "0"])
    )
    assert adjusted >= 80 and adjusted > plain + 5


@pytest.mark.parametrize("split_seed", range(5))
def test_probabilities_from_five_photos_a_class_can_be_trusted(food, split_seed, capsys):
    line = food([5, 5] + [0] * 8)
    for folder in sorted(Path("set").glob("*/*"), key=lambda path: path.name)[4:]:
        shutil.rmtree(folder)
    train.run([*line, "--dataset", "set/train", "--split-seed", str(split_seed), "--out", "run"])
    answers = as_json(capsys, "run", "set/test")
    right = [Path(answer["path"]).parent.name == answer["label"] for answer in answers]
    assert abs(sum(answer["probability"] for answer in answers) - sum(right)) < 0.15 * len(right)


@pytest.mark.parametrize(
    "line, signs",
    [
        ("--variant spc --layer 11", "first"),
        ("--variant spc+ssva --layer 12", "sum"),
        ("--variant spc --layer 12 --signs first", "first"),
    ],
)
def test_the_papers_signs_are_the_default_wherever_a_block_follows(line, signs):
    assert values(line, "signs") == [signs]
    assert Config().signs == SPC(tokens=9, dim=16).config.signs == "first"


def test_a_run_from_an_older_one_keeps_its_signs():
    assert parse(["--weights", str(ROOT / "tests/release6/spc")]).signs == "sum"


@pytest.mark.parametrize("rank, sizes", [(4, [12, 32]), (16, [24, 32]), (32, [40, 40])])
def test_the_sketch_follows_the_rank_by_one_rule(rank, sizes):
    assert values(f"--variant spc+idrsvd --rank {rank}", "sketch_size idrsvd_dim") == sizes
    for c in Config(rank=rank), SPC(rank=rank).config, SPC(Config(), rank=rank).config:
        assert [c.sketch_size, c.idrsvd_dim] == sizes
    assert values(f"--rank {rank} --sketch-size 33", "sketch_size") == [33]


def test_the_sketch_follows_a_new_rank_after_an_earlier_run(checkpoint):
    assert values("--weights run", "sketch_size") == [6]
    assert values("--weights run --rank 6", "sketch_size") == [14]
