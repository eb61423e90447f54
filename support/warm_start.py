"""What a new model keeps of an earlier run, beyond its backbone."""

from pathlib import Path
from typing import Any

from support import weight_files
from support.console import say
from svdvit import SVDViT


def earlier_run(source: str) -> dict[str, Any]:
    """The checkpoint that `--weights` names, or nothing if it names anything else."""
    if source in ("none", *weight_files.NAMED) or not Path(source).expanduser().is_file():
        return {}
    return weight_files.read(source).run or {}


def inherited(values: dict[str, Any]) -> dict[str, Any]:
    """The earlier run's model is the default. Under another variant, its options don't apply."""
    config = earlier_run(values.get("weights", "none")).get("config", {})
    if config and values.get("variant", config["variant"]) != config["variant"]:
        return {name: config[name] for name in ("image_size", "layer")}
    return {name: value for name, value in config.items() if name != "num_classes"}


def carry_over(model: SVDViT, run: dict[str, Any], classes: list[str] | None) -> None:
    """Keep the module if the variant is the same, and the head if the classes are."""
    own, kept = model.state_dict(), ["backbone"]
    wanted = {
        "module": (("spc.", "readout."), run["config"]["variant"] == model.config.variant),
        "head": (("head.",), run["classes"] == classes),
    }
    for part, (prefixes, matches) in wanted.items():
        old = {name: value for name, value in run["model"].items() if name.startswith(prefixes)}
        # A sketch is not learned, and its size follows the image's.
        old = {k: v for k, v in old.items() if not k.endswith(".sketch")}
        if matches and old and all(k in own and own[k].shape == v.shape for k, v in old.items()):
            own |= old
            kept.append(part)
    model.load_state_dict(own)
    say(f"Starting from the earlier run's {', '.join(kept)}")
