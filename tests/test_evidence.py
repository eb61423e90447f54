"""The evidence for an answer: that it finds a shortcut, that it is faithful, and its sheet."""

import math
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import releases
import torch
import torch.nn.functional as F
from conftest import fails, make_photos, noise_photos, run, small_model, weights_file
from PIL import Image, ImageDraw

import data
import evaluate
import svdvit
import train
from evaluate import evidence
from support import evidence_picture
from svdvit import VARIANTS, load_checkpoint

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(1))
RECIPES = {"quick": "dinov2-small", "laptop": "in21k"}


@pytest.mark.parametrize("variant", ["cls", "cls8", "mean", "whitened", "attentive"])
def test_integrated_gradients_sum_to_the_change_in_the_score(variant):
    model, images = small_model(variant=variant, stop_gradient=True).double(), IMAGES.double()
    tokens = model.inspect(images, 2).tokens
    blank = torch.cat([tokens[:, :-16], tokens[:, -16:].mean(1, True).expand(-1, 16, -1)], 1)
    with torch.no_grad():
        parts = evaluate._integrated_gradients(model, images, lambda logits: logits[:, 0], 300)
    change = (model.finish(tokens, 2) - model.finish(blank, 2))[:, 0]
    torch.testing.assert_close(parts.sum(1), change, atol=1e-3, rtol=0)


def test_occlusion_credits_only_the_windows_around_what_matters():
    image = torch.zeros(1, 3, 24, 24)
    image[..., 4:8, 20:] = 1  # the patch in row 1 and column 5
    found = evaluate._occlusion(small_model(image_size=24), image, lambda x: 1 - x[:, 0, 5, 21])[0]
    assert found[:3, 4:].min() > 0 and found[1, 5] == found.max()
    assert not found[3:].any() and not found[:, :4].any()


class Largest(torch.nn.Module):
    """A user's own pooling."""

    def __init__(self, config):
        super().__init__()

    def forward(self, x):
        return torch.cat([x.amax(1, keepdim=True), x[:, 1:]], dim=1)


@pytest.mark.parametrize("layer", [0, 3])
@pytest.mark.parametrize("variant", [*VARIANTS, "mine"])
def test_every_variant_gives_a_map_for_each_photo_alone(variant, layer, monkeypatch):
    monkeypatch.setitem(svdvit.POOLINGS, "mine", Largest)
    model = small_model(variant=variant, layer=min(layer, 2 if variant in svdvit.SELECTIONS else 3))
    with torch.no_grad():
        maps = evidence(model, IMAGES)
    assert maps.shape == (3, 4, 4) and maps.std() > 0 and model.head.weight.grad is None
    torch.testing.assert_close(evidence(model, IMAGES[1:2]), maps[1:2], atol=2e-3, rtol=2e-2)


@pytest.mark.parametrize(
    "path",
    sorted(releases.HERE.glob("release*/*/ckpt.pt")),
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
def test_every_releases_checkpoints_give_one(path):
    maps = evidence(load_checkpoint(path)[0], releases.images())
    assert maps.shape == (2, 4, 4) and maps.std() > 0


def test_the_sheet_shows_the_photo_and_each_sign_in_its_place():
    values = torch.zeros(1, 4, 4)
    values[0, 0, 3], values[0, 2, 1] = 5, -5
    evidence_picture.draw(
        Path("a.png"),
        [(torch.tensor([255, 0, 0]).byte().view(3, 1, 1).expand(3, 16, 16), 0, "a")],
        iter([(values[0], torch.arange(16))]),
    )
    pixels = np.asarray(Image.open("a.png"))[8 + 28 :: 56, 8 + 28 :: 56].astype(
        int
    )  # patch centres
    assert (pixels[:4, :4] == (255, 0, 0)).all() and len(set(pixels[3, 7])) == 1
    assert (
        np.abs(pixels[0, 7] - evidence_picture.FOR).max()
        < 15
        > np.abs(pixels[2, 5] - evidence_picture.AGAINST).max()
    )


def test_a_sheet_takes_any_script_and_stops_at_its_limit(capsys):
    run(make_photos(Path("set"), ["カモメ", "نورس 🐦", "crème\nbrûlée"]), "run")
    evaluate.main(["run", "set", "--picture", "why.png"])
    out, said = capsys.readouterr()
    assert out.count(".png: ") == 21 and "holds 12 photos" in said and "12 of 12" in said
    assert Image.open("why.png").size == (
        3 * evidence_picture.WIDTH,
        4 * evidence_picture.HEIGHT + 24,
    )


def test_with_no_photos_it_shows_the_surest_mistakes(photos, capsys):
    run(photos, "run", calibrate=False)
    noise_photos("new/gull", "new/tern", "new/wren", count=4)
    evaluate.main(["run", "--dataset", "new", "--picture", "why.png", "--csv", "a.csv"])
    rows = [line.split(",") for line in Path("a.csv").read_text().splitlines()[1:]]
    wrong = [row for row in rows if row[4] == "0"]
    drawn = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Drawing")]
    assert len(drawn) == len(wrong) > 1
    said = {
        f"{Path(name).name}, {answer}, {truth}": float(p) for name, truth, answer, p, _ in wrong
    }
    sure = [said[re.sub(r"^.*?: | \(.*%\)|true class: ", "", line)] for line in drawn]
    assert sure == sorted(said.values(), reverse=True) and sure[0] > sure[-1]


def test_the_picture_explains_the_class_in_its_caption(checkpoint, photos, monkeypatch):
    """In 16 bits, a close call can go the other way than in the float32 of `evidence`."""
    model = load_checkpoint(checkpoint)[0]
    image = model.preprocess(Image.open(photos / "gull/0.png"))[None]
    last = model(image).argmin(1)
    monkeypatch.setattr("support.hardware.with_autocast", lambda m, *_: lambda x: -m(x))
    monkeypatch.setattr(evaluate, "evidence", spy := Mock(wraps=evidence))
    evaluate.main(["run", str(photos / "gull/0.png"), "--picture", "why.png"])
    assert spy.call_args.args[2].equal(last)
    assert not evidence(model, image, last).equal(evidence(model, image))


def test_with_no_mistakes_there_is_no_sheet(checkpoint, capsys):
    saved = torch.load(checkpoint)
    saved["model"]["head.bias"][1] = 1e4  # Everything is a tern.
    torch.save(saved, checkpoint)
    noise_photos("new/tern")
    evaluate.main(["run", "--dataset", "new", "--picture", "why.png"])
    assert "why.png" in capsys.readouterr().err and not Path("why.png").exists()


def test_a_sheet_replaces_only_a_sheet(checkpoint, photos):
    photo = photos / "gull" / "0.png"
    for _ in range(2):
        evaluate.main(["run", str(photo), "--picture", "why.png"])
    before = photo.read_bytes()
    for path in (photo, "why.jpg"):
        assert "--picture" in fails(evaluate.main, "run", photo, "--picture", path)
    assert photo.read_bytes() == before


# ---- With real photos and weights. `pytest -s` prints the figures in docs/foreground.md. ----


def trained(recipe, size, signs):
    """Small pictures save time, since a map takes some thirty passes through the model."""
    weights_file(RECIPES[recipe])
    line = f"--config configs/{recipe}.yaml --dataset set --out run --precision float32"
    line += f" --image-size {size} --signs {signs}"
    # The default, `auto`, would not learn a stamp in a corner, so there would be none to find.
    train.main([*line.split(), "--variant=whitened" if recipe == "quick" else "--min-steps=0"])
    model, test = load_checkpoint("run")[0], data.load("set")[1]
    return model, torch.stack([model.preprocess(test.picture(i)) for i in range(len(test))])


def mark(picture, kind):
    pen = ImageDraw.Draw(picture)
    if kind == "stamp":
        pen.rectangle((168, 168, 223, 223), "white")
        pen.text((174, 180), "STOCK\nPHOTO", "black", font_size=14)
    else:
        pen.rectangle((0, 0, 223, 223), outline="white", width=12)
    return picture


MARKED = {
    "stamp": ("food-101/images/apple_pie", 60),
    "frame": ("CUB_200_2011/images/017.Cardinal", 50),
}


@pytest.mark.parametrize(
    "recipe, kind, signs",
    [
        *((recipe, kind, "sum") for recipe in RECIPES for kind in MARKED),
        ("laptop", "stamp", "first"),
    ],
)
def test_it_finds_a_shortcut(real_data, recipe, kind, signs):
    """Both classes show one dish or bird, so only the mark tells them apart. With the paper's
    signs, the thin frame is not found in every photo, as the manual says."""
    folder, count = MARKED[kind]
    for i, path in enumerate(sorted((real_data / folder).iterdir())[:count]):
        picture = Image.open(path).convert("RGB").resize((224, 224))
        place = Path("set", "test" if i >= 0.8 * count else "train", "marked" if i % 2 else "plain")
        place.mkdir(parents=True, exist_ok=True)
        (mark(picture, kind) if i % 2 else picture).save(place / f"{i:02}.jpg", quality=92)
    # At 112 pixels, the frame touches half of ViT-B's patches, and gets no more than its share.
    model, images = trained(recipe, 224 if (recipe, kind) == ("laptop", "frame") else 112, signs)
    maps = evidence(model, images[: len(images) // 2]).relu()
    pixels = torch.tensor(np.array(mark(Image.new("L", (224, 224)), kind)) / 255)
    region = F.adaptive_max_pool2d(pixels[None], maps.shape[1:]) > 0  # the patches that it touches
    share, area = ((maps * region).sum((1, 2)) / maps.sum((1, 2))).mean(), region.float().mean()
    print(f"\n{recipe}: the {kind} covers {area:.0%} of the patches and holds {share:.0%}")
    assert share >= (0.5 if kind == "stamp" else 1.5 * area)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_is_faithful(real_data, recipe):
    for folder in sorted((real_data / "CUB_200_2011/images").iterdir())[::5]:
        for i, path in enumerate(sorted(folder.iterdir())[:12]):
            (place := Path("set", "test" if i >= 10 else "train", folder.name)).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(path, place / path.name)
    model, images = trained(recipe, 112, "sum")
    maps = torch.cat([evidence(model, some) for some in images.split(4)])
    torch.manual_seed(0)
    ranked, at_random = (drop(model, images, each) for each in (maps, torch.rand_like(maps)))
    print(f"\n{recipe}: the top fifth costs {ranked:.1%}, and a random fifth {at_random:.1%}")
    assert ranked >= max(0.1, 2 * at_random)


@torch.no_grad()
def drop(model, images, maps):
    """How far the answer's probability falls when the top fifth of the patches is painted over."""
    top = maps.flatten(1).topk(math.prod(maps.shape[1:]) // 5).values[:, -1, None, None]
    hidden = F.interpolate((maps >= top)[:, None].float(), images.shape[2:]) > 0
    before, answers = model(images).softmax(1).max(1)
    after = model(torch.where(hidden, images.mean((2, 3), keepdim=True), images)).softmax(1)
    return (before - after[range(len(images)), answers]).mean()
