"""Starting from `--weights RUN`: what the new model takes over besides the backbone."""

from support.checkpoint_type import Checkpoint
from support.console import say
from svdvit import SVDViT


def carry_over(model: SVDViT, checkpoint: Checkpoint, classes: list[str]) -> None:
    """Keep the pooling or readout if the variant is the same, and the head if the classes are."""
    own, old, kept = model.state_dict(), checkpoint["model"], ["backbone"]
    same_variant = checkpoint["config"]["variant"] == model.config.variant
    for part, prefixes, matches in (
        ("pooling" if model.spc else "readout", ("spc.", "readout."), same_variant),
        ("head", "head.", checkpoint["classes"] == classes),
    ):
        # We don't copy the SVD's random sketch: it isn't learned, and depends on the image's size.
        names = [name for name in old if name.startswith(prefixes) and "sketch" not in name]
        if matches and names and all(n in own and own[n].shape == old[n].shape for n in names):
            # Calibration divided the head by a temperature. We undo that before training goes on.
            scale = checkpoint["temperature"] if part == "head" else 1
            own |= {name: scale * old[name] for name in names}
            kept.append(part)
    model.load_state_dict(own)
    say(f"Starting from the earlier run's {', '.join(kept)}")
