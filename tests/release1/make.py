"""Writes the files beside it. Only the first release's code can run it:

git worktree add /tmp/release 1745333
cd /tmp/release && PYTHONPATH=. python CHECKOUT/tests/release1/make.py
"""

import argparse
import contextlib
import importlib
import inspect
import json
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image

HERE = Path(__file__).parent
MODULES = ["rsvd", "svdvit", "data", "train", "evaluate", "weights_convert", "settings", "cache"]
MODULES += [
    f"experiments.{name}"
    for name in "benchmark fidelity foreground heatmaps intervals mask report tables".split()  # noqa: SIM905
]
RECIPE = (
    "--dataset photos --weights none --image-size 16 --patch-size 4 --dim 12 --depth 2 --heads 2 "
    "--mlp-ratio 2 --layer 1 --rank 4 --ssva-tokens 2 --sketch-size 6 --idrsvd-dim 8 --epochs 4 "
    "--warmup-epochs 1 --batch-size 8 --lr 1e-2 --no-augment --device cpu --precision float32"
)
RUNS = {
    "cls8": "--variant cls8",
    "mean": "--variant mean",
    "spc": "--variant spc --signs solver",
    "spc+ssva+idrsvd": "--variant spc+ssva+idrsvd",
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


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def flags(main):
    """Each flag of a command, with its default and choices."""
    found = {}

    def look(parser, *_, **__):
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[flag] = [str(action.default), sorted(map(str, action.choices or []))]
        raise StopIteration

    methods = dict.fromkeys(["parse_known_args", "parse_intermixed_args"], look)
    with patch.multiple(argparse.ArgumentParser, **methods), contextlib.suppress(StopIteration):
        main([])
    return found


def interface():
    names, commands = {}, {}
    for module in map(importlib.import_module, MODULES):
        for name, value in vars(module).items():
            key = f"{module.__name__}:{name}"
            if name.startswith("_"):
                continue
            if f"\n{name} = " in inspect.getsource(module):  # a constant of its own
                names[key] = None
            elif getattr(value, "__module__", None) == module.__name__:
                names[key] = arguments(value)
                for member, content in vars(value).items() if inspect.isclass(value) else ():
                    if not member.startswith("_"):
                        plain = inspect.isfunction(content)
                        names[f"{key}.{member}"] = arguments(content) if plain else None
        if hasattr(module, "main"):
            commands[module.__name__] = flags(module.main)
    return {"names": names, "flags": commands}


def main():
    import train
    from svdvit import load_checkpoint

    def logits(out):
        return load_checkpoint(f"{out}/ckpt.pt")[0](images()).tolist()

    write_photos()
    expected = {}
    for name, extra in RUNS.items():
        train.main(f"{RECIPE} {extra} --out {name}".split())
        expected[name] = logits(name)

    train.main(f"{RECIPE} --out whole".split())
    expected["half, when finished"] = logits("whole")
    stop = patch.object(train, "_report", side_effect=[None, KeyboardInterrupt])
    with stop, contextlib.suppress(SystemExit):
        train.main(f"{RECIPE} --out half".split())
    expected["half"] = logits("half")

    for name in (*RUNS, "half"):
        shutil.copytree(name, HERE / name, dirs_exist_ok=True)
    (HERE / "logits.json").write_text(json.dumps(expected) + "\n")
    (HERE / "interface.json").write_text(json.dumps(interface()) + "\n")


if __name__ == "__main__":
    main()
