import csv
from argparse import Namespace

import numpy as np
from conftest import fails, run
from PIL import Image

import data
from experiments import heatmaps
from support.shapes import draw_shape
from svdvit import load_checkpoint, preprocess


def test_the_panels_show_the_vectors_on_a_scale_centred_on_zero(checkpoint, photos):
    path = photos / "gull" / "0.png"
    figure = heatmaps._figure(
        Namespace(
            images=[str(path)],
            weights="in21k",
            checkpoint=[checkpoint] * 2,
            layers=[1, 3],
            vectors=2,
        )
    )
    panels = [axis.images[0] for axis in figure.axes if axis.get_title() == "layer 3, vector 2"]
    image = preprocess(data.read_image(path), 16, 0)
    vector = load_checkpoint(checkpoint)[0].inspect(image[None], 3).u[0, 4:, 1].view(4, 4)
    assert len(panels) == 2 and panels[0].get_clim() == (-1, 1)
    assert np.allclose(panels[0].get_array(), vector / vector.abs().max())


def test_the_command(checkpoint, photos):
    path = (photos / "gull" / "0.png").rename("a $\\b$.png")
    arguments = [str(path), "--checkpoint", str(checkpoint)]
    heatmaps.main([*arguments, "--out", "new/maps.png"])
    with Image.open("new/maps.png") as picture:
        assert picture.width > 1000
    assert "0 to 3" in fails(heatmaps.main, *arguments, "--layers", 4, "--out", "a.png")
    assert "overwrite" in fails(heatmaps.main, *arguments, "--out", path)


def test_a_shape_is_drawn_by_its_name_with_the_runs_prediction():
    run("shapes", "run", epochs=1, batch_size=500, micro_batch=500, augment=False)
    with open("run/predictions.csv") as file:
        row = next(csv.DictReader(file))
    args = Namespace(
        images=[row["image"]], checkpoint=["run/ckpt.pt"], layers=None, vectors=1, weights=""
    )
    axes = heatmaps._figure(args).axes
    assert axes[0].get_xlabel() == f"{row['prediction']} ({float(row['probability']):.0%})"
    assert np.array_equal(axes[0].images[0].get_array(), draw_shape(4000)[0])
    attention = next(axis for axis in axes if axis.get_title().startswith("attention"))
    assert [image.get_alpha() for image in attention.images] == [None, 0.6]
