from argparse import Namespace

import numpy as np
from conftest import fails
from PIL import Image

import data
from experiments import heatmaps
from svdvit import load_checkpoint


def test_the_panels_show_the_vectors_on_a_scale_centred_on_zero(checkpoint, photos):
    path = photos / "gull" / "0.png"
    figure = heatmaps._figure(
        Namespace(images=[path], checkpoint=[checkpoint] * 2, layers=[1, 3], vectors=2)
    )
    panels = [axis.images[0] for axis in figure.axes if axis.get_title() == "layer 3, vector 2"]
    image = heatmaps._whole(data.read_image(path), 16)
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
