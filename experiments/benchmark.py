"""What does the SVD cost? Time SVD-ViT beside timm's plain ViT, `rsvd` beside PyTorch's own, our
loader beside torchvision's, and a whole run beside a plain script's.

    python -m experiments.benchmark [--image-size 448] [--only models foreground svd loader run]

A machine's speed drifts, so the contenders take turns, in a rotating order, and each round gives
one ratio. The tables show the median ratio and its quartiles. Weights and images are random.
"""

import argparse
import itertools
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import datasets, transforms

import data
import train
from rsvd import rsvd
from support import console, flags, hardware
from support.console import progress
from support.errors import InputError, plain_errors
from support.tables import table
from support.weight_configs import DINOV2_SMALL, TIMM
from svdvit import Config, SVDViT, scale_pixels
from workflow.settings import Settings

Jobs = Mapping[str, Callable[[], object]]
PHOTO = Path(__file__).parent.parent / "docs" / "cat.jpg"
# For the loader: a size, its grain, and how many photos make a round.
CASES = [((4000, 3000), 4, 2), ((4000, 3000), 0, 2), ((500, 375), 4, 64)]


def race(
    jobs: Jobs, rounds: int, device: torch.device, clock: Callable[[], float] = time.perf_counter
) -> dict[str, np.ndarray]:
    """Each job's seconds in each round, in a rotating order, after a round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for turn in progress(range(rounds + 1), "timing"):
        for name in np.roll(list(jobs), turn):
            began = clock()
            jobs[name]()
            torch.get_device_module(device).synchronize()
            times[name].append(clock() - began)
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def ratio(times: np.ndarray, reference: np.ndarray) -> str:
    """The median over rounds, with its quartiles."""
    low, middle, high = np.percentile(times / reference, [25, 50, 75])
    return f"{middle:.3f} ({low:.2f} to {high:.2f})"


def _peak_bytes(job: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that a job holds at once, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events: Any = profile.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in events.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes), default=0)


def _models(args: argparse.Namespace, device: torch.device, precision: str) -> str:
    import timm

    size, (dim, heads) = args.image_size, TIMM[args.model]
    models = {"timm": timm.create_model(f"vit_{args.model}_patch16_224", img_size=size).to(device)}
    for variant, layer in ("cls", 11), ("spc", 11), ("spc+ssva+idrsvd", 9):
        name = variant if variant == "cls" else f"{variant}, layer {layer}"
        config = Config(variant=variant, layer=layer, image_size=size, dim=dim, heads=heads)
        models[name] = SVDViT(config).to(device)
    images = torch.randn(args.batch_size, 3, size, size, device=device)
    labels = torch.randint(1000, (args.batch_size,), device=device)
    s = Settings(batch_size=args.batch_size)
    machine = hardware.Machine(device, precision)
    classes, learners = data.Split([], [0], 1000 * [""], []), {}
    for name, model in list(models.items())[1:]:  # Ours take train.py's own step.
        loss_of = train.make_loss(hardware.with_autocast(model, *machine), s, classes, machine)
        learners[name] = train.make_learner(s, model, loss_of, machine)
    adam = torch.optim.Adam(models["timm"].parameters(), 1e-4, fused=True)

    def learn(name: str) -> None:
        models[name].train()
        if name in learners:
            train.step(learners[name], images, labels)
            return
        with hardware.autocast(device, precision):
            loss = F.cross_entropy(models[name](images), labels)
        loss.backward()
        adam.step()
        adam.zero_grad()

    def infer(name: str) -> None:
        with torch.no_grad(), hardware.autocast(device, precision):
            models[name].eval()(images)

    rows = []
    # Between steps, training holds the weights and Adam's two averages; inference the weights.
    for task, job, copies in ("training step", learn, 3), ("inference", infer, 1):
        jobs = {name: partial(job, name) for name in models}
        times, memory = race(jobs, args.rounds, device), {}
        for name, t in times.items():
            held = copies * sum(p.nbytes for p in models[name].parameters())
            memory[name] = held + _peak_bytes(jobs[name], device)
            speed = [f"{1000 * np.median(t):.0f}", ratio(t, times["timm"]), ratio(t, times["cls"])]
            space = [f"{memory[name] / 1e6:.0f}", f"{memory[name] / memory['timm']:.3f}"]
            rows.append([task, name, *speed, *space])
    header = ["Task", "Model", "ms", "Time ÷ timm's", "Time ÷ cls's", "Peak MB", "Memory ÷ timm's"]
    return table(header, rows)


def _dropping(args: argparse.Namespace, device: torch.device, precision: str) -> str:
    """A frozen pass through a model of dinov2-small's size, with and without dropping patches."""
    shape: dict[str, Any] = DINOV2_SMALL | {"layer": 8}
    models = {name: SVDViT(Config(variant=name, **shape)) for name in ("cls", "foreground")}
    images = torch.randn(args.batch_size, 3, 224, 224, device=device)
    jobs = {
        name: partial(hardware.with_autocast(model.to(device).eval(), device, precision), images)
        for name, model in models.items()
    }
    with torch.no_grad():
        times = race(jobs, args.rounds, device)
    rows = [[n, f"{1000 * np.median(t):.0f}", ratio(t, times["cls"])] for n, t in times.items()]
    return table(["dinov2-small at 224 pixels", "ms", "Time ÷ cls's"], rows)


def _solvers(args: argparse.Namespace, device: torch.device) -> str:
    tokens = 1 + (args.image_size // 16) ** 2
    # Rows have lengths 1, 1/2, 1/3, ... in a random order, so the spectrum decays as real ones do.
    places = 1 + torch.rand(args.matrices, tokens, 1, device=device).argsort(dim=1)
    x = (torch.randn(args.matrices, tokens, 768, device=device) / places).requires_grad_()
    solvers: dict[str, Callable[[], Tensor]] = {
        "torch.svd_lowrank(q=16, niter=2)": lambda: torch.svd_lowrank(x, 16, 2)[0][..., :8],
        "rsvd": lambda: rsvd(x, 8)[0],
    }

    def both_ways(solver: Callable[[], Tensor]) -> None:
        summaries = solver().mT @ x
        torch.autograd.grad(summaries, x, torch.ones_like(summaries))

    jobs: Jobs = {name: partial(both_ways, solver) for name, solver in solvers.items()}
    times = race(jobs, args.rounds, device)
    best = torch.linalg.eigvalsh(x.detach().double() @ x.detach().double().mT)[:, -8:].sum()
    rows = []
    for name, solver in solvers.items():
        missed = 1 - ((solver().detach().double().mT @ x.detach().double()) ** 2).sum() / best
        reference = next(iter(times.values()))
        speed = [f"{1000 * np.median(times[name]):.0f}", ratio(reference, times[name])]
        rows.append([name, *speed, f"{_peak_bytes(jobs[name], device) / 1e6:.0f}", f"{missed:.0e}"])
    title = f"U and U^T X, forward and backward, {args.matrices}×{tokens}×768"
    return table([title, "ms", "Speed-up", "Peak MB", "Energy missed"], rows)


def enlarged(photo: Image.Image, size: tuple[int, int], grain: int = 4) -> Image.Image:
    """Grain, like a sensor's, makes the JPEG as large as a camera's, and as slow to read."""
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC))
    noise = grain * np.random.default_rng(0).standard_normal((*pixels.shape[:2], 1), np.float32)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def _loaders(rounds: int, image_size: int) -> str:
    resize = transforms.Resize(round(image_size / 0.875))
    crops = {
        "central": [resize, transforms.CenterCrop(image_size)],
        "random": [transforms.RandomResizedCrop(image_size), transforms.RandomHorizontalFlip()],
    }
    scaling = [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    rows = []
    for size, grain, photos in CASES:
        with tempfile.TemporaryDirectory() as root:
            (path := Path(root, "cat", "cat.jpg")).parent.mkdir()
            enlarged(data.read_image(PHOTO), size, grain).save(path, quality=90)
            for crop, steps in crops.items():
                theirs = datasets.ImageFolder(root, transforms.Compose(steps + scaling))
                ours = data.Photos(data.load(root)[0], image_size, 0.875, crop == "random")
                jobs = {
                    "theirs": partial(_load, theirs, photos, itertools.count()),
                    "ours": partial(_load, ours, photos, itertools.count()),
                }
                times = race(jobs, rounds, torch.device("cpu"), time.process_time)
                each = [f"{1000 * np.median(t) / photos:.1f}" for t in times.values()]
                name = f"{size[0]} × {size[1]}, {path.stat().st_size / 1e6:.2f} MB"
                rows.append([name, crop, *each, ratio(times["theirs"], times["ours"])])
    return table(["Photo", "Crop", "ImageFolder, CPU ms", "Ours, CPU ms", "Speed-up"], rows)


def _load(dataset: Any, photos: int, seeds: Iterator[int]) -> Tensor:
    """With the same seeds, both datasets draw the same crops."""
    tensors = []
    for seed in itertools.islice(seeds, photos):
        torch.default_generator.manual_seed(seed)
        tensors.append(dataset[(0, seed) if isinstance(dataset, data.Photos) else 0][0])
    batch = torch.stack(tensors)
    return scale_pixels(batch) if isinstance(dataset, data.Photos) else batch


def _whole_runs(args: argparse.Namespace, device: torch.device, precision: str) -> str:
    """The commands themselves, from JPEG files of the size of CUB's, with imports and all."""
    photos, epochs, on_cuda = args.photos, args.epochs, device.type == "cuda"
    pace = 100 if on_cuda else 2  # images a second: a guess for a small card, and a slow CPU
    minutes = args.repeats * (3 + 4 * photos * epochs / pace / 60)  # Compiling takes about three.
    console.say(f"Timing four runs of {epochs} epochs, in about {minutes:.0f} minutes")
    seconds: dict[str, list[tuple[float, float]]] = {}  # in the training epochs, and in all
    with tempfile.TemporaryDirectory() as root:
        _write_birds(folder := Path(root, "CUB_200_2011"), photos)
        sizes = {"epochs": epochs, "batch_size": args.batch_size, "image_size": args.image_size}
        sizes |= {"device": device, "precision": precision}
        plain = ["-m", "experiments.plain", str(folder / "images"), *map(str, sizes.values())]
        ours = ["train.py", *flags.as_flags(sizes | {"weights": "none", "data_dir": root})]
        ours += ["--dataset", "cub", "--variant", "spc", "--layer", "11", "--out", f"{root}/run"]
        commands = {"The plain script": plain, "The same, compiled": [*plain, "compile"]}
        commands |= {"train.py": ours, "train.py --compile": [*ours, "--compile"]}
        for name, words in progress(args.repeats * list(commands.items()), "whole runs"):
            shutil.rmtree(f"{root}/run", ignore_errors=True)
            began, command = time.perf_counter(), [sys.executable, *words]
            result = subprocess.run(command, cwd=flags.HOME, capture_output=True, text=True)
            if result.returncode:
                console.note(f"{name} failed: {result.stderr.strip().splitlines()[-1:]}")
                continue
            paces = re.findall(r"([\d,.]+) images/s", result.stdout + result.stderr)
            training = sum(photos / float(pace.replace(",", "")) for pace in paces)
            seconds.setdefault(name, []).append((training, time.perf_counter() - began))
    rows, medians = [], {name: np.median(times, axis=0) for name, times in seconds.items()}
    for name, (training, whole) in medians.items():
        share = whole / medians.get("The plain script", [np.nan])[-1]
        rows.append(
            [name, *(f"{x:.1f}" for x in (training, whole - training, whole)), f"{share:.2f}"]
        )
    title = f"{epochs} epochs of {photos:,} photos, median of {args.repeats}"
    return table([title, "Training epochs, s", "The rest, s", "In all, s", "÷ plain"], rows)


def _write_birds(folder: Path, photos: int) -> None:
    """So many training and test photos, in class folders and also listed as CUB lists them."""
    photo, count = enlarged(data.read_image(PHOTO), (500, 375)), min(200, photos)
    lines = {"classes": [f"{label} {label}" for label in range(count)]}
    for i in range(2 * photos):
        name = f"{'train' if i < photos else 'test'}/{i % count}/{i}.jpg"
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(folder / "images" / name, quality=90, comment=str(i))  # No two are copies.
        row = {"images": name, "image_class_labels": i % count, "train_test_split": int(i < photos)}
        for index, value in row.items():
            lines.setdefault(index, []).append(f"{i} {value}")
    for index, texts in lines.items():
        (folder / f"{index}.txt").write_text("\n".join(texts))


@plain_errors(smaller="--batch-size or --matrices")
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time SVD-ViT beside timm's plain ViT.")
    add = parser.add_argument
    add("--batch-size", type=int, help="images per step (default: 32 on CUDA, else 8)")
    add("--image-size", type=int, default=224, help="a multiple of 16 (default: 224)")
    add("--model", choices=("small", "base"), default="base", help="for models (default: base)")
    add("--matrices", type=int, default=128, help="the batch for rsvd alone (default: 128)")
    add("--rounds", type=int, default=12, help="turns for each contender (default: 12)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", choices=hardware.PRECISIONS, help="(default: as train.py)")
    add("--photos", type=int, help="in each split of a whole run (default: 2,048 on CUDA, else 64)")
    add("--epochs", type=int, default=3, help="of a whole run (default: 3)")
    add("--repeats", type=int, default=1, help="of each whole run (default: 1)")
    parts = ("models", "foreground", "svd", "loader", "run")
    add("--only", nargs="+", choices=parts, default=parts[:-1], help="(default: all but run)")
    args = parser.parse_args(argv)
    if {"models", "run"} & {*args.only} and find_spec("timm") is None:
        raise InputError("the benchmark compares with timm: pip install timm")
    device = hardware.pick_device(args.device)
    device = torch.device("cpu") if device.type == "mps" else device
    usual = {"batch_size": 8, "photos": 64}
    if device.type == "cuda":  # With 32 images, the four models and a step fit in 12 GB.
        usual = {"batch_size": 32, "photos": 2048}
    vars(args).update({name: value for name, value in usual.items() if vars(args)[name] is None})
    for name in ("batch_size", "matrices", "rounds", "repeats", "photos", "epochs"):
        if vars(args)[name] < 1:
            raise InputError(f"--{name.replace('_', '-')} must be above 0.")
    Settings(image_size=args.image_size)  # for its checks
    precision = args.precision or hardware.native_precision(device)
    machine = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        machine = torch.cuda.get_device_name()
    print(
        f"{machine}, PyTorch {torch.__version__}, {precision}, batch {args.batch_size}, "
        f"{args.image_size} pixels, {args.rounds} rounds.\n"
    )
    torch.manual_seed(0)
    if "run" in args.only:  # This goes first, while our own process holds none of a card's memory.
        print(_whole_runs(args, device, precision), flush=True)
    if "models" in args.only:
        print(_models(args, device, precision), flush=True)
    if "foreground" in args.only:
        print(_dropping(args, device, precision), flush=True)
    if "svd" in args.only:
        print(_solvers(args, device), flush=True)
    if "loader" in args.only:
        torch.set_num_threads(1)  # as in a loader's worker
        print(_loaders(args.rounds, args.image_size))


if __name__ == "__main__":
    main()
