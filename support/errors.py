"""Turning a user's mistake into one line that names the cause and the way out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from support.console import say
from svdvit import InputError  # It lives there so that svdvit.py works when it is copied out.

# Only CUDA has an exception for running out of memory. Other devices say it in these words.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
NO_SHARED_MEMORY = ("out of shared memory", "allocate shared memory", "</torch_")


@contextmanager
def plain_errors(smaller: str = "--micro-batch") -> Iterator[None]:
    """Wraps each command's `main`, so that a user's mistake or Ctrl-C shows no traceback. Any
    other error is a bug, and keeps its traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not (explanation := explain(error, smaller)):
            raise
        sys.exit(f"error: {explanation}")
    except KeyboardInterrupt as stop:  # Its message, if any, says how to resume.
        say(f"\nStopped. {stop}".rstrip())
        sys.exit(130)


def explain(error: Exception, smaller: str) -> str | None:
    """What to say of a failure that comes from the machine, and not from a bug."""
    text = f"{error} {error.__cause__}"
    if any(words in text for words in NO_SHARED_MEMORY):
        return (
            "the loader's workers ran out of shared memory. In Docker, raise it with "
            "--shm-size 8g. Or give --workers 0."
        )
    if str(error).startswith("DataLoader worker"):
        return (
            f"{first_line(error.__cause__ or error)} A system that runs out of memory kills "
            "processes, so try fewer --workers. Add --resume to go on with a run."
        )
    says_so = any(words in text for words in OUT_OF_MEMORY)
    if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return (
            f"the device ran out of memory. Lower {smaller}. If that doesn't help, the model is "
            "too large: a wide readout's head grows with the number of classes."
        )
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        cause = first_line(getattr(error, "inner_exception", error))
        return f"--compile failed: {cause} To go without it, give --no-compile."
    return None


def first_line(error: BaseException) -> str:
    """Another library's message, as one sentence of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ") + "."


@contextmanager
def plain_worker_errors() -> Iterator[None]:
    """PyTorch wraps a loader process's error in its traceback. We keep only the message."""
    try:
        yield
    except (InputError, OSError) as error:
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        raise type(error)(message) from None
