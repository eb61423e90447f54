"""Writes tests/releaseN/. Only that release's code can run it:

git worktree add /tmp/release 1745333
cd /tmp/release && PYTHONPATH=. python CHECKOUT/tests/releases.py 1

That is release 1. Release 2 is dddd42c, 3 is a4f9a15, 4 is 79ba847, 5 is b5ae16b, and 6 is 77f3bef.
"""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image

HERE = Path(__file__).parent
RECIPE = (
    "--dataset photos --weights none --image-size 16 --patch-size 4 --dim 12 --depth 2 --heads 2 "
    "--mlp-ratio 2 --layer 1 --rank 4 --ssva-tokens 2 --sketch-size 6 --idrsvd-dim 8 --epochs 4 "
    "--warmup-epochs 1 --batch-size 8 --lr 1e-2 --no-augment --device cpu --precision float32"
)
RUNS = {  # each release's finished runs
    1: {
        "cls8": "--variant cls8",
        "mean": "--variant mean",
        "spc": "--variant spc --signs solver",
        "spc+ssva+idrsvd": "--variant spc+ssva+idrsvd",
    },
    2: {"subspace": "--variant subspace --freeze 2 --subspace-rank 4 --subspace-power 0.5"},
    3: {"whitened": "--variant whitened --freeze 2 --stop-gradient --crop 0 --label-smoothing 0.3"},
    4: {"whitened": "--variant whitened --freeze 2 --min-steps 20"},
    5: {"foreground": "--variant foreground --freeze 2 --min-steps 20"},
    6: {"spc": "--variant spc"},  # It fixed every sign, without being asked.
}
HALF = {
    1: "",
    2: "--variant spc+ssva --freeze 1 --label-smoothing 0.3 --head-lr 2e-2",
    3: "--variant covariance --freeze 2 --label-smoothing 0.3 --logit-adjustment 1.5",
    # Its warm-up is longer than the run, which that release took to mean a tenth of the run.
    4: "--variant attentive --freeze 2 --min-steps 20 --warmup-epochs 5",
    # It has random crops, several passes in a step, SGD's state, and none for the loss scaler.
    5: "--variant spc --augment --micro-batch 3 --optimizer sgd --lr 0.1",
    6: "--variant spc+ssva --augment --min-crop 0.5 --save-every 1",
}


def write_photos():
    """Each photo has a copy, which the first release's split took no notice of."""
    rng = random.Random(0)
    for name in ("gull", "tern", "wren"):
        Path("photos", name).mkdir(parents=True)
        for i in range(5):
            photo = Image.frombytes("RGB", (20, 20), rng.randbytes(1200))
            photo.save(f"photos/{name}/{i}.png")
            photo.save(f"photos/{name}/{i} copy.png")


def images():
    return (0.01 * torch.arange(2 * 3 * 16 * 16.0) ** 1.3).sin().view(2, 3, 16, 16)


def main(release):
    import train
    from svdvit import load_checkpoint

    def logits(out):
        return load_checkpoint(f"{out}/ckpt.pt")[0](images()).tolist()

    write_photos()
    expected = {}
    for name, extra in RUNS[release].items():
        train.main(f"{RECIPE} {extra} --out {name}".split())
        expected[name] = logits(name)

    train.main(f"{RECIPE} {HALF[release]} --out whole".split())
    # A later release may fit another temperature, so these are the logits before that.
    temperature = load_checkpoint("whole/ckpt.pt")[1].get("temperature", 1)
    expected["half, when finished"] = (temperature * torch.tensor(logits("whole"))).tolist()
    seed = torch.manual_seed

    def stop_before_the_third_epoch(number):
        if number == 2:
            raise KeyboardInterrupt
        return seed(number)

    with patch("torch.manual_seed", stop_before_the_third_epoch), contextlib.suppress(SystemExit):
        train.main(f"{RECIPE} {HALF[release]} --out half".split())
    expected["half"] = logits("half")

    folder = HERE / f"release{release}"
    for name in (*RUNS[release], "half"):
        shutil.copytree(
            name, folder / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".lock")
        )
    (folder / "logits.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
