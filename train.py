"""Settings -> a trained checkpoint, on one device.

    python train.py --dataset cub --variant spc --layer 11

The other settings default to the paper's recipe: ImageNet-21k weights, nothing frozen, random
crops, Adam, 50 epochs, and scoring on the data set's own test split. `Settings` lists them all.

This is ordinary fine-tuning (§4.1). We start from pretrained weights and repeat one step: show the
model a batch of photos, measure how wrong it is (the loss), work out how each weight would change
that (the gradient), and move every weight a little the better way. An epoch shows each photo once.

    loss = F.cross_entropy(model(photos), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

The SVD needs no loss of its own, since gradients flow through it as through any other layer.

Read the recipe, `Settings`, and then `train`: it is the whole program, in five stages. Below it
come its parts: the photos and the model, the schedule, the step, and how the defaults are chosen.
"""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import evaluate
import rsvd
import svdvit
import weights_convert
from support import answers, cache, datasets, flags, hardware, limits, run_folder, seen
from support.console import UserError, note, plain_errors, progress, say, some
from support.files import atomic, user_path
from svdvit import POOLINGS, READOUTS, Config, SVDViT
from weights_convert import SHAPE, Weights

CHOICES: dict[str, tuple[str, ...]] = {
    "signs": rsvd.SIGN_RULES,
    "optimizer": ("adam", "sgd"),
    "precision": ("auto", *hardware.PRECISIONS),
}


@dataclass(kw_only=True)
class Settings(Config):
    """The paper's recipe (§4.1). Each field, here and in `Config`, is a flag (`--batch-size 32`)
    and a YAML key (`batch_size: 32`), and its comment is its `--help`. `decide`, near the end of
    the file, changes a few for a user's own photos and for variants that the paper lacks."""

    # -- The photos --
    dataset: str = "cub"  # cub, aircraft, cars, food101, cifar100, shapes, or a folder of your own
    data_dir: str = "data"  # where the named data sets live or are downloaded
    num_classes: int = 0  # the number of classes to expect; 0 accepts what the data has
    test_fraction: float = 0.2  # share held out for testing, in a folder with no test split
    val_fraction: float = 0.0  # share of the training set to hold out and score in place of test
    split_seed: int = 0  # chooses the held-out images, so that runs of any seed share them
    augment: bool = True  # random crops and flips
    crop: float = 0.875  # the central crop's share of the shorter side, or 0 for the whole photo

    # -- The starting point --
    weights: str = "in21k"  # in21k, augreg, dinov2-small, none, a file of weights or an earlier run
    freeze: int = 0  # leave the embedding and this many blocks untrained; 0 trains everything
    cache: bool = True  # with freeze and no augmentation, keep the frozen blocks' output on disk
    cache_dir: str = "cache"  # where that output is kept

    # -- Training --
    epochs: int = 50  # passes over the training set
    warmup_epochs: float = 5.0  # epochs in which the learning rate rises to its peak
    min_steps: int = 0  # each epoch repeats its photos until the run has about this many steps
    enough_photos: int = 0  # with fewer a class, a readout's patch_weight shrinks in proportion
    batch_size: int = 128  # images per optimizer step
    optimizer: str = "adam"  # the update rule
    lr: float = 1e-4  # peak learning rate
    head_lr: float | None = None  # the head's peak learning rate; unset, it is lr
    momentum: float = 0.9  # SGD's momentum, or Adam's first beta
    weight_decay: float = 0.0  # decoupled for Adam, as in AdamW
    label_smoothing: float = 0.0  # share of each label that is spread over all classes
    logit_adjustment: float = 0.0  # tau: how far the loss makes up for classes of uneven size
    calibrate: bool = False  # at the end, scale the logits so that probabilities can be trusted
    seed: int = 0  # decides initial weights, order, augmentation and sketches

    # -- The machine --
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    precision: str = "auto"  # auto is bfloat16 if native, else float16 on CUDA, else float32
    micro_batch: int = 32  # images per forward pass; gradients add up to a whole batch
    workers: int | None = None  # loader processes; unset, none on a CPU and up to 8 beside a GPU
    compile: bool = False  # run the model through torch.compile

    # -- The run's folder --
    out: str | None = None  # the run's folder; unset, a new one under runs/
    eval_every: int = 1  # epochs between scorings; the last epoch is always scored
    save_every: int = 1  # epochs between checkpoints; the last epoch is always saved
    resume: bool = False  # go on from the run's last saved epoch, if it has one

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.check(vars(self) | {"patches": self.patches}, CHOICES)


def train(s: Settings, start: Weights | SVDViT, saved: dict[str, Any]) -> dict[str, Any]:
    """Carry out a run, and return its final scores with its folder under "out". A new run starts
    from weights. A resumed one brings its own model, and the rest of its checkpoint as `saved`."""
    device = hardware.pick_device(s.device)
    precision = hardware.native_precision(device) if s.precision == "auto" else s.precision
    say(f"{s.variant} on {device} in {precision}")
    if device.type == "cpu" and s.weights != "none" and not s.freeze:
        note("on a CPU, training every block can take days. The recipes in configs/ take minutes.")

    # 1. List the photos: those to learn from, and those to score on.
    learn, scored, facts = list_photos(s, start.run if isinstance(start, Weights) else {}, saved)

    # 2. Build the model. A checkpoint is its weights, and all that is needed to use or resume it.
    model = (new_model(s, start, learn) if isinstance(start, Weights) else start).to(device)
    history = saved.get("history", [])  # the loss and scores of each epoch so far
    checkpoint: dict[str, Any] = {
        "format": "svdvit",
        "version": svdvit.CHECKPOINT_VERSION,
        "config": asdict(model.config),
        "classes": learn.classes,
        "precision": precision,
        "settings": run_folder.record(vars(s)),
        "origin": saved["origin"] if saved else origin(s.weights),
        "temperature": saved.get("temperature", 1.0),
        "history": history,
        **facts,
    }
    name = f"{s.variant}-{s.layer}" if model.spc else s.variant
    out = user_path(s.out) if s.out else run_folder.new_folder(s.dataset, name)

    with run_folder.claimed(out, resuming=bool(saved)):
        run_folder.write_records(out, checkpoint)

        # 3. Make the batches, the loss and the optimizer, which also freezes blocks.
        network, train_loader, scored_loader = make_batches(s, model, learn, scored, precision)
        # Mixed precision: matrix products, nearly all of the work, run several times faster in 16
        # bits. The weights stay in 32, since a step is often too small to change a 16-bit number.
        forward = hardware.running(network, device, precision)
        # Compile around that, not inside it, or the SVD's backward pass would get 16 bits too.
        loss_of = make_loss(torch.compile(forward) if s.compile else forward, s, learn)
        optimizer = make_optimizer(model, s)
        scaler = torch.amp.GradScaler(device.type, enabled=precision == "float16")  # See `step`.
        states: dict[str, Any] = {"optimizer": optimizer, "scaler": scaler}
        for part, state in saved.get("optimizer", {}).items():
            if state:  # The scaler has none, unless the run was in float16.
                states[part].load_state_dict(state)

        # 4. Loop: a step for every batch, and then a score on photos that no step has seen.
        steps, losses, logits, began = len(train_loader), [], None, time.monotonic()
        for done, epoch in enumerate(range(len(history), s.epochs), start=1):
            # All randomness in an epoch (order, crops and sketches) comes from this one seed. So
            # the weights and the optimizer are a run's whole state, and are enough to resume it.
            seed = s.seed * 1_000_003 + epoch
            torch.manual_seed(seed)
            model.train()
            batches = progress(train_loader.epoch(seed), f"epoch {epoch + 1}", steps)
            for number, (inputs, labels) in enumerate(batches, start=epoch * steps):
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * schedule(s, number, steps)
                losses.append(step(loss_of, optimizer, scaler, inputs, labels, s.micro_batch))
                limits.check_skips(losses, s.epochs * steps)
            history.append(run_folder.epoch_record(epoch + 1, losses[-steps:]))

            model.eval()
            last = epoch + 1 == s.epochs
            if last and s.calibrate:
                logits = evaluate.predict(forward, scored_loader)
                checkpoint["temperature"] = evaluate.calibrate(model.head, logits, scored.labels)
            if last or (epoch + 1) % s.eval_every == 0:
                logits = evaluate.predict(forward, scored_loader)
                history[-1]["split"] = "val" if s.val_fraction else "test"
                history[-1] |= evaluate.score(logits, scored.labels)

            # 5. Write the checkpoint. A finished run has no more use for the optimizer's state.
            if last or (epoch + 1) % s.save_every == 0:
                whole = checkpoint | {"model": model.state_dict()}
                if not last:
                    whole["optimizer"] = {part: states[part].state_dict() for part in states}
                with atomic(out / "ckpt.pt", run_folder.RESUME) as file:
                    torch.save(whole, file)
            run_folder.write_metrics(out, history)
            run_folder.report_epoch(history[-1], s.epochs, (time.monotonic() - began) / done)

        # PAPER-SILENT: we report the last epoch. Picking the best by test accuracy inflates it.
        if logits is None:  # The run had trained to its end before.
            logits = evaluate.predict(forward, scored_loader)
        truth = scored.labels, scored.classes
        answers.write_predictions(out / "predictions.csv", logits, scored.names, *truth, top=1)
        say(answers.mistakes(logits, *truth))
    return {"split": history[-1]["split"], **evaluate.score(logits, scored.labels), "out": str(out)}


# ---- The photos, the model and the batches ----


def list_photos(
    s: Settings, earlier: dict[str, Any], saved: dict[str, Any]
) -> tuple[data.Split, data.Split, dict[str, Any]]:
    """The photos to learn from, those to score, and what a checkpoint records of them.

    A data set may come with a test split. If it doesn't, we hold one out ourselves. Settings that
    are chosen by their test score overfit the test photos. So for tuning, `val_fraction` holds out
    validation photos too, and the run never looks at the test ones. `earlier` is the checkpoint
    that a new run starts from, and `saved` the one that a resumed run goes on with, if any.
    """
    whole, test = data.load(s.dataset, s.data_dir)
    if len(whole.classes) < 2 or s.num_classes not in (0, len(whole.classes)):
        raise UserError(datasets.wrong_classes(s.dataset, whole.classes, s.num_classes))
    shares = {"test": 0 if test else s.test_fraction, "val": s.val_fraction}
    tested = None if s.val_fraction else test
    learned = seen.learned(earlier, s.dataset, whole.by_name()) if earlier else set()
    if saved:  # A resumed run keeps the split that it had.
        held_out, learned = saved["held_out"], set(saved["learned"])
    else:
        memo = user_path(s.cache_dir) / "thumbnails.txt" if s.cache else None
        used = [whole, tested] if tested else [whole]
        small = {} if s.dataset in datasets.NAMES else data.thumbnails(used, memo)
        held_out = data.set_aside(whole, test, shares, s.split_seed, learned, small)
    learn = whole.subset(set(whole.names).difference(*held_out.values()))
    scored = tested or whole.subset(held_out["val" if s.val_fraction else "test"])

    facts: dict[str, Any] = {
        "held_out": held_out,
        "hashes": whole.by_name() | scored.by_name(),
        "learned": sorted(learned.union(learn.hashes)),
        "fingerprint": seen.fingerprint(*[(x.names, x.labels, x.classes) for x in (whole, scored)]),
    }
    if saved:
        run_folder.refuse_other_photos(saved, facts)
    why = datasets.test_split(s.dataset, tested.names) if tested else "held out of each class"
    say(f"{s.dataset}: {len(whole.classes):,} classes ({some(whole.classes)})")
    say(f"Training on {len(learn):,} images, and scoring {len(scored):,}: {why}")
    seen.note_leaks(scored.by_name(), facts["learned"])
    return learn, scored, facts


def new_model(s: Settings, weights: Weights, learn: data.Split) -> SVDViT:
    """A pretrained ViT, with the variant's own parts and a new head for these classes."""
    config = model_config(s, len(learn.classes))
    if s.enough_photos:  # Few photos can't tell which of many features matter, so lean on [CLS].
        config.patch_weight *= min(1, len(learn) / config.num_classes / s.enough_photos)
    width = READOUTS[s.variant](config).width if s.variant in READOUTS else s.dim
    limits.check_size(vars(config), head=width * config.num_classes)
    torch.manual_seed(s.seed)
    return weights_convert.build(config, weights, learn.classes)


def model_config(s: Settings, num_classes: int) -> Config:
    config = Config(**{field.name: getattr(s, field.name) for field in fields(Config)})
    return replace(config, num_classes=num_classes)


def make_batches(
    s: Settings, model: SVDViT, learn: data.Split, scored: data.Split, precision: str
) -> tuple[hardware.Forward, data.Loader, data.Loader]:
    """The part of the model that a batch goes through, batches to learn from, and ones to score."""
    network: hardware.Forward = model
    sets: list[Any] = [data.Photos(x, s.image_size, s.crop, s.augment) for x in (learn, scored)]
    # Frozen blocks, whose weights don't learn, always turn the same crop into the same tokens. So
    # we can cache those, and start from them.
    if s.cache and s.freeze and not s.augment:
        network = partial(model.finish, start=s.freeze)
        sets = [cached_tokens(s, model, photos, precision) for photos in sets]

    repeats = max(1, round(s.min_steps * s.batch_size / s.epochs / len(learn)))
    if repeats > 1:
        say(f"Each epoch shows the photos {repeats} times, for about {s.min_steps:,} steps in all")
    device = model.pos_embed.device
    workers, pin = hardware.pick_workers(s.workers, device), device.type == "cuda"
    train_loader = data.Loader(sets[0], repeats * [*range(len(learn))], s.batch_size, workers, pin)
    scored_loader = data.Loader(sets[1], range(len(scored)), s.micro_batch, workers, pin)
    return network, train_loader, scored_loader


@torch.no_grad()
def cached_tokens(s: Settings, model: SVDViT, photos: data.Photos, precision: str) -> cache.Tokens:
    """A dataset like `photos` that holds their tokens after the frozen blocks."""
    device, split = model.pos_embed.device, photos.split
    blocks = torch.nn.Sequential(*model.blocks[: s.freeze]).eval()
    frozen = hardware.running(lambda images: blocks(model.embed(images)), device, precision)

    # The folder's name is a hash of all that the tokens depend on: code, settings and weights.
    code: list[Any] = [data, svdvit.as_seen, svdvit.center_crop, svdvit.preprocess]
    code += [SVDViT.embed, svdvit.Block, svdvit.Attention]
    recipe = [s.image_size, s.crop, split.banner, precision, device.type]
    weights = [model.cls_token, model.pos_embed, *model.patch_embed.parameters()]
    weights += blocks.parameters()
    probe = frozen(svdvit.preprocess(cache.PROBE, s.image_size, s.crop)[None])[0]
    folder = cache.folder_for(s.cache_dir, code, recipe, weights, probe)
    tokens = cache.Tokens(folder, probe, split.hashes, split.labels)

    missing = tokens.missing()
    size = 4 if device.type == "cpu" else s.micro_batch  # A CPU is fastest with a few at a time.
    loader = data.Loader(photos, missing, size, hardware.pick_workers(s.workers, device))
    computed = (each for images, _ in loader.epoch() for each in frozen(images))
    for index, each in zip(progress(missing, "frozen blocks"), computed, strict=True):
        tokens.store(index, each)
    return tokens


def origin(weights: str) -> dict[str, str | None]:
    """Hashes of what makes a run, apart from its settings and photos."""
    return run_folder.origin(weights, rsvd, svdvit, weights_convert, data, sys.modules[__name__])


# ---- The schedule ----


def schedule(s: Settings, step: int, steps_per_epoch: int) -> float:
    """The share of the peak rate: a straight rise, the warm-up, and then half a cosine.

    Why warm up? At first the head knows nothing, and Adam has seen too few gradients to judge
    their size. Full steps then would wreck what pretraining built. Why decay? Each batch pulls a
    different way, and only small steps let the weights settle between them.
    """
    # A run no longer than its warm-up would never decay, so it warms up for a tenth instead.
    warmup_epochs = s.warmup_epochs if s.warmup_epochs < s.epochs else s.epochs / 10
    warmup, total = warmup_epochs * steps_per_epoch, s.epochs * steps_per_epoch
    if step < warmup:
        return min(1.0, (step + 1) / warmup)
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


# ---- The step ----


def step(
    loss_of: Callable[[Tensor, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    inputs: Tensor,
    labels: Tensor,
    micro_batch: int,
) -> float | None:
    """Learn from one batch, and return its loss. These are the four lines at the top of the file,
    with three additions.

    Accumulation: a whole batch may not fit in memory. But its gradient is the sum of its images'
    gradients, and `backward` adds to what is there, so we can go a piece at a time.

    The scaler: in float16 small gradients round to zero, so it enlarges the loss, and undoes that
    later. bfloat16 has float32's range and needs none of that: then the scaler does nothing.

    A skip: one NaN would spread to every weight, so its batch takes no step, and returns None.
    """
    losses = []
    for x, y in zip(inputs.split(micro_batch), labels.split(micro_batch), strict=True):
        loss = loss_of(x, y) / len(labels)  # this piece's share of the batch's mean
        scaler.scale(loss).backward()  # `loss.backward()`: the gradients
        losses.append(loss.detach())
    scaler.unscale_(optimizer)

    total = torch.stack(losses).sum()
    gradients = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    finite = (total + torch.nn.utils.get_total_norm(gradients)).isfinite().item()
    if finite:
        scaler.step(optimizer)  # `optimizer.step()`: the weights move
    scaler.update()
    optimizer.zero_grad()
    return total.item() if finite else None


def make_loss(
    forward: hardware.Forward, s: Settings, learn: data.Split
) -> Callable[[Tensor, Tensor], Tensor]:
    """Cross-entropy, summed over the images: -log of the probability given to the true class.

    Label smoothing asks for less than certainty, which keeps a wide head from overfitting.

    With class imbalance, a model learns to favour the common classes. Logit adjustment (Menon et
    al., ICLR 2021) supplies that bias itself, in training alone, so that the model need not learn
    it: it adds the log of a class prior, proportional to (class size)^τ, to the logits. Smoothing
    must spread in the same proportions, or it would push every answer toward the rare classes.
    With even classes, or τ = 0, the prior is flat and this is the usual loss.
    """
    sizes = torch.tensor(learn.labels).bincount(minlength=len(learn.classes)).clamp_min(1)
    log_prior = (s.logit_adjustment * (sizes / sizes.max()).log()).log_softmax(0)  # (classes,)

    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = forward(inputs)  # a score for each class: (batch, classes)
        truth, prior = F.one_hot(labels, len(sizes)), log_prior.exp()
        targets = (1 - s.label_smoothing) * truth + s.label_smoothing * prior
        return F.cross_entropy(logits + log_prior.to(logits), targets.to(logits), reduction="sum")

    return loss_of


def make_optimizer(model: SVDViT, s: Settings) -> torch.optim.Optimizer:
    """Adam keeps two running averages for every weight: of its gradient, and of that squared.

    It moves the weight by the learning rate times the first over the root of the second. So a
    weight whose gradients agree moves about as far as the rate says, however large or small they
    are, and one whose gradients disagree moves less. Those averages are the optimizer's "state".
    They are twice the model's size, and resuming needs them.
    """
    if s.freeze:  # That many blocks keep their weights, and need no gradients computed.
        for part in (model.cls_token, model.pos_embed, model.patch_embed, model.blocks[: s.freeze]):
            part.requires_grad_(False)
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # The head and a readout start from nothing, so they can have a higher rate than all the rest.
    new = [p for name, p in learning.items() if name.startswith(("head.", "readout."))]
    body = [p for name, p in learning.items() if not name.startswith(("head.", "readout."))]
    groups = [{"params": body, "peak": s.lr}, {"params": new, "peak": s.head_lr or s.lr}]
    # Weight decay shrinks every weight a little at each step. Without it, AdamW is plain Adam.
    # `fused` updates all weights in one go.
    common: dict[str, Any] = {"lr": s.lr, "weight_decay": s.weight_decay, "fused": True}
    if s.optimizer == "sgd":  # SGD keeps only a fading sum of the gradients, its momentum.
        return torch.optim.SGD(groups, momentum=s.momentum, **common)
    return torch.optim.AdamW(groups, betas=(s.momentum, 0.999), **common)


# ---- The defaults. Nothing below changes the method. ----

_QUICK = "configs/quick.yaml"
# We can't know that a crop or a mirror keeps a user's labels, or that the classes are even.
_FOR_A_FOLDER = {"crop": 0.0, "augment": False, "logit_adjustment": 1.5}
_NOT_INHERITED = {"dataset", "num_classes", "test_fraction", "val_fraction", "split_seed", "seed"}
_NOT_INHERITED |= {"weights", "precision", "calibrate", *SHAPE, *run_folder.PORTABLE}


def decide(
    given: dict[str, Any], look_up: Callable[[str], Weights] = weights_convert.look_up
) -> tuple[dict[str, Any], Weights]:
    """A new run's settings, and its weights. Each layer beats those before it: the paper's recipe,
    what a user's own folder needs, the weights, the variant, and what the user has `given`."""
    is_folder = given.get("dataset", Settings.dataset) not in datasets.NAMES
    named = {"config", "variant", "layer", "weights", "freeze", "image_size", *SHAPE} & given.keys()
    if is_folder and not named:
        say(f"Using {_QUICK}, the recipe for a folder of your own")
        given = flags.recipe(Settings, flags.HOME / _QUICK) | given
    weights = look_up(given.get("weights", Settings.weights))
    values = vars(Settings()) | (_FOR_A_FOLDER if is_folder else {})
    values |= weights_convert.shape_for(weights, given)
    kept = inherited(vars(Settings()) | weights.run["settings"], given) if weights.run else {}
    suited = for_variant(values | kept | given)
    values |= suited | kept | given
    values["calibrate"] = given.get("calibrate", is_folder or values["label_smoothing"] > 0)
    values.pop("config", None)
    return below_the_pooling(values), weights


def inherited(earlier: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """An earlier run's model and recipe, less whatever doesn't suit the new run."""
    names, now = earlier.keys() - _NOT_INHERITED, earlier | given
    if "config" in given:  # Another recipe is named, so only the model stays.
        names &= vars(Config()).keys()
    if "config" in given or any(now[name] != earlier[name] for name in ("variant", "freeze")):
        names -= (for_variant(earlier) | for_variant(now)).keys() - {"layer"}
    if now["variant"] != earlier["variant"]:  # The old variant's options go with it.
        names -= vars(Config()).keys() - {"image_size", "layer"}
        names -= {"layer"} if earlier["layer"] >= earlier["depth"] else set()
    return {name: earlier[name] for name in names}


def for_variant(values: dict[str, Any]) -> dict[str, Any]:
    """What suits this variant. docs/settings.md says how each value was chosen."""
    frozen, suited = values["freeze"] >= values["depth"], dict[str, Any]()
    if values["variant"] in READOUTS:
        suited |= {"head_lr": 2e-2, "label_smoothing": 0.3}
        if frozen:
            suited |= {"stop_gradient": True, "min_steps": 500, "enough_photos": 20}
    elif frozen:
        suited |= {"head_lr": 2e-3, "min_steps": 200 if values["variant"] in POOLINGS else 5000}
    if values["variant"] in POOLINGS:  # After the last block, SPC collapses (§4.4).
        suited["layer"] = min(Config.layer, values["depth"] - 1)
    return suited


def below_the_pooling(values: dict[str, Any]) -> dict[str, Any]:
    """The blocks after a pooling must learn to read its tokens, so freezing stops there."""
    inside = values["variant"] in POOLINGS and values["layer"] < values["freeze"] <= values["depth"]
    return values | {"freeze": values["layer"]} if inside else values


def changes(stored: dict[str, Any], given: dict[str, Any]) -> str:
    """How `given` contradicts a stored run. One that lacks a key had the value in `Settings`."""
    stored = vars(Settings()) | stored
    return run_folder.changes(stored, below_the_pooling(stored | given))


def to_resume(given: dict[str, Any]) -> Path | None:
    """`--out`, or else the data set's newest run that agrees with what is given, if any."""
    if not given.get("resume"):
        return None
    if given.get("out"):
        return out if ((out := user_path(given["out"])) / "ckpt.pt").exists() else None
    runs = run_folder.runs_on(given.get("dataset", Settings.dataset), given.get("weights"))
    return next((out for out in runs if not changes(run_folder.settings_in(out), given)), None)


def run(argv: list[str] | None = None) -> dict[str, Any]:
    """Do what a command line asks for."""
    given = flags.given(Settings, argv, CHOICES | {"variant": svdvit.VARIANTS})
    if out := to_resume(given):  # It goes on with its own settings, whatever today's defaults are.
        model, saved = svdvit.load_checkpoint(out)
        if changed := changes(saved["settings"], given):
            raise UserError(f"can't resume {out}: {changed}. {run_folder.AS_IT_WAS}")
        if "weights" in given:
            run_folder.refuse_other_weights(saved, given["weights"])
        moved = {name: given[name] for name in given.keys() & {"dataset", *run_folder.PORTABLE}}
        say(f"Resuming {out} after epoch {len(saved['history'])}")
        return train(Settings(**saved["settings"] | moved | {"out": str(out)}), model, saved)

    values, weights = decide(given)
    usual = vars(Settings()) | given
    if chosen := [f"{n} {v}" for n, v in values.items() if v != usual[n] and n not in SHAPE]:
        say(f"Defaults that suit this run: {', '.join(chosen)}")
    return train(Settings(**values), weights, {})


@plain_errors(svdvit.InputError)
def main(argv: list[str] | None = None) -> None:
    answers.report_run(run(argv))


if __name__ == "__main__":
    main()
