import json
import os
import random
import re
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import pytest
import torch
from PIL import Image

import data
import evaluate
import train
from support import download, weight_files
from support.flags import as_flags
from support.hardware import Machine
from support.shapes import draw_shape
from svdvit import Config, SVDViT
from workflow import starting

ROOT = Path(__file__).parent.parent
CPU = Machine(torch.device("cpu"), "float32")
SMALL = {
    "image_size": 16,
    "patch_size": 4,
    "dim": 24,
    "depth": 3,
    "heads": 2,
    "layer": 2,
    "rank": 4,
    "ssva_tokens": 2,
    "sketch_size": 6,
    "iterations": 1,
}
RECIPE = {
    **SMALL,
    "weights": "none",
    "augment": True,
    "crop": 0.875,
    "min_steps": 0,
    "epochs": 2,
    "save_every": 1,
    "batch_size": 8,
    "lr": 3e-3,
    "device": "cpu",
    "precision": "float32",
}


def small_model(**changes):
    """Every parameter is random, so that no zero head or unit norm can hide a mistake."""
    torch.manual_seed(0)
    model = SVDViT(Config(**{**SMALL, "num_classes": 5, **changes}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def make_photos(root, classes=("gull", "tern", "wren"), count=7):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for i in range(count):
            draw_shape(4 * i + label)[0].save(root / name / f"{i}.png")
    return root


def noise_photos(*folders, count=10):
    """JPEGs that differ from each other, and from those of any other folder."""
    for folder in map(Path, folders):
        folder.mkdir(parents=True, exist_ok=True)
        rng = random.Random(str(folder))
        for i in range(count):
            photo = Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize((96, 64))
            photo.save(folder / f"{i:03}.jpg")


def birds(*roots, count=10):
    noise_photos(*(f"{root}/{name}" for root in roots for name in ("gull", "tern")), count=count)


def flags(dataset, out, **changes):
    return as_flags({**RECIPE, "dataset": dataset, "out": out, **changes})


def run(dataset, out, **changes):
    return train.run(flags(dataset, out, **changes))


def plan(argv):
    """The settings of the new run that these flags ask for, and what it starts from."""
    return starting.new(starting.read_flags(argv))


def parse(argv):
    return plan(argv)[0]


def first_model(argv, classes="abc"):
    """The model that such a run starts from."""
    s, start = plan(argv)
    return train.new_model(s, start.weights, labelled(range(len(classes)), classes))


def stop_at(monkeypatch, when, error):
    """Raise the error at that step, counted from now."""
    steps = Mock(wraps=train.step, side_effect=[DEFAULT] * when + [error])
    monkeypatch.setattr(train, "step", steps)


def interrupted(argv, steps):
    """Begin a run, and press Ctrl-C after so many steps."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, steps, KeyboardInterrupt())
        train.run(argv)


def as_json(capsys, *arguments):
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def rate(folder):
    """Give every JPEG a rating, as a photo manager does: its bytes change, and no pixel."""
    for path in Path(folder).rglob("*.jpg"):
        content = path.read_bytes()
        path.write_bytes(content[:2] + b"\xff\xfe\x00\x09rated 5" + content[2:])


def labelled(labels, classes):
    return data.Split(
        list(labels), list(labels), list(classes), [f"{i}.jpg" for i in range(len(labels))]
    )


def held_out(out):
    return torch.load(Path(out, "ckpt.pt"))["held_out"]


def as_version_1(checkpoint):
    saved = torch.load(checkpoint)
    del saved["hashes"], saved["learned"], saved["origin"], saved["held_out"]["left_out"]
    del saved["signatures"], saved["chosen"], saved["temperature"]
    torch.save(saved | {"version": 1}, checkpoint)


def python_blocks(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S))


def script(name, *arguments):
    return [sys.executable, str(ROOT / name), *map(str, arguments)]


def fails(main, *arguments):
    """The one-line message with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    message = stop.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message
    return message


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Each of pytest's processes then has one core.
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that uses real photos or weights is left out unless `-m real` asks for it."""
    for item in items:
        if {"real_data", "real_weights"} & set(item.fixturenames):
            item.add_marker("real")


@pytest.fixture(autouse=True)
def no_downloads(request, monkeypatch):
    """Any other test may reach only its own server, and sees none of the user's weights."""
    if not request.node.get_closest_marker("real"):
        urlopen = download.urlopen

        def only_loopback(address, **options):
            assert address.full_url.startswith("http://127.0.0.1:"), "this test needs `real`"
            return urlopen(address, **options)

        monkeypatch.setattr(download, "urlopen", only_loopback)
        monkeypatch.setenv("TORCH_HOME", "no weights here")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


@pytest.fixture
def checkpoint(photos, tmp_path):
    run(photos, tmp_path / "run")
    return tmp_path / "run" / "ckpt.pt"


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT / os.environ.get("SVDVIT_TEST_DATA", "unset")
    if not folder.is_dir():
        pytest.skip("SVDVIT_TEST_DATA does not name a folder of real images")
    return folder.resolve()


def weights_file(name):
    """A wrong address or checksum fails the test."""
    return weight_files.locate(name)


@pytest.fixture(scope="session")
def real_weights():
    return weights_file("in21k")


@pytest.fixture
def server(tmp_path):
    """A folder, and the loopback address that serves it."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    (folder := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()
