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
        if any(words in f"{error} {error.__cause__}" for words in NO_SHARED_MEMORY):
            sys.exit(
                "error: the loader's workers ran out of shared memory. In Docker, raise it with "
                "--shm-size 8g. Or give --workers 0."
            )
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
            cause = next((line for line in str(error).splitlines() if "Compiler" in line), error)
            sys.exit(
                f"error: --compile failed ({str(cause).splitlines()[0][:200]}). It needs a C++ "
                "compiler, and Triton on CUDA. Install those, or give --no-compile."
            )
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not known and not any(words in str(error) for words in OUT_OF_MEMORY):
            raise
        sys.exit(
            f"error: the device ran out of memory. Lower {smaller}. If that doesn't help, the "
            "model is too large: a wide readout's head grows with the number of classes."
        )
    except KeyboardInterrupt as stop:  # Its message, if any, says how to resume.
        say(f"\nStopped. {stop}".rstrip())
        sys.exit(130)


@contextmanager
def plain_worker_errors() -> Iterator[None]:
    """PyTorch wraps a loader process's error in its traceback. We keep only the message."""
    try:
        yield
    except (InputError, OSError) as error:
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        raise type(error)(message) from None
