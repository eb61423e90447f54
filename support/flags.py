"""A dataclass's fields as flags and YAML keys.

Both arrive as text and go through `convert`, so they accept the same spellings. We don't let YAML
guess the types, because it would read `1e-4` as a string, and a folder named `no` as a boolean.
The last three functions go the other way, from values to a command line that the user can paste.
"""

import argparse
import difflib
import inspect
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import Field, fields
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, get_args

import yaml

from support.errors import InputError

MAX_YAML_BYTES = 1_000_000  # The limit also holds for a file whose aliases have been expanded.
MAX_YAML_DEPTH = 20
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
Values = dict[str, Any]  # some of the fields, by name
HOME = Path(__file__).parent.parent  # where configs/ lies
FIRST = ("dataset", "out", "variant", "layer", "weights", "epochs", "resume")  # --help's top
LINE = r"^    (?:# -- (.*) --|(\w+): .*?(?:  # (.*))?)$"  # a title, or a field and its comment


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")  # One line, in place of a page of usage.


@cache
def parser(declared: Any, nargs: str | None = None) -> Parser:
    """A flag for each field of a dataclass. Its help is the comment at the end of the field's line,
    and its group the last comment like `# -- Title --` above it."""
    result = Parser(
        description="Train an SVD-ViT. Every flag is also a YAML key. The defaults shown are the "
        "paper's recipe. A folder of your own, the weights and the variant change some of them, "
        "and the run says which (docs/settings.md).",
        usage="%(prog)s [--config FILE] [flags]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    first = group = result.add_argument_group("What most runs need")
    first.add_argument("--config", metavar="FILE", help="a YAML file of settings (default: none)")
    source = "".join(inspect.getsource(c) for c in declared.__mro__[:-1])
    left = {field.name: field for field in fields(declared)}
    for title, name, comment in re.findall(LINE, source, re.MULTILINE):
        group = result.add_argument_group(title) if title else group
        if field := left.pop(name, None):
            listed = f": {', '.join(declared.CHOICES[name])}" if name in declared.CHOICES else ""
            default = "unset" if field.default is None else field.default
            text = f"{comment}{listed} (default: {default})".replace("%", "%%")
            kind: Any = {"metavar": "X", "nargs": nargs}
            kind = {"action": argparse.BooleanOptionalAction} if field.type is bool else kind
            flag = "--" + name.replace("_", "-")
            (first if name in FIRST else group).add_argument(flag, help=text, **kind)
    return result


def convert(declared: tuple[Field, ...], texts: Values, where: str = "") -> Values:
    """Give each value its field's type."""
    types: dict[str, Any] = {field.name: field.type for field in declared}
    values = {}
    for name, raw in texts.items():
        if name not in types:
            near = difflib.get_close_matches(name.lower(), types, 1)
            hint = f"Did you mean {near[0]}?" if near else "See --help."
            raise InputError(f"{where}there is no setting {name!r}. {hint}")
        kind, *optional = get_args(types[name]) or [types[name]]
        unset = optional and str(raw).lower() in ("", "null", "~")
        values[name] = None if unset else typed_as(kind, raw, where + name)
    return values


def typed_as(kind: type, raw: Any, name: str) -> Any:
    with suppress(ValueError, KeyError):
        value = BOOLEANS[str(raw).lower()] if kind is bool else kind(str(raw))
        is_one = raw != "" and not isinstance(raw, list | dict)
        if is_one and (kind is not float or math.isfinite(value)):
            return value
    raise InputError(f"{name} must be {WANTED[kind]}, not {raw!r:.80}.")


def read_yaml(name: str | Path) -> dict[str, Any]:
    """A file's keys, with every value as text, or as lists and dictionaries of text."""
    path = Path(name).expanduser()
    if not path.exists():  # `configs/demo.yaml` works from any folder.
        path = HOME / name
    if not path.is_file():
        raise FileNotFoundError(f"there is no settings file {name}.")
    too_large = InputError(
        f"{name} is too large for settings: the limits are {MAX_YAML_BYTES:,} bytes, with any "
        f"aliases written out, and {MAX_YAML_DEPTH} levels of nesting."
    )
    if path.stat().st_size > MAX_YAML_BYTES:
        raise too_large
    size = 0

    def plain(node: Any, depth: int) -> Any:
        nonlocal size
        size += 1 + len(node.value)
        if size > MAX_YAML_BYTES or depth > MAX_YAML_DEPTH:
            raise too_large
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, depth + 1) for item in node.value]
        mapping = {}
        for key_node, value_node in node.value:
            key = str(plain(key_node, depth + 1)).replace("-", "_")
            if key in mapping:  # YAML would keep the last value, which may not be the intended one.
                raise yaml.YAMLError(f"{key} is set again on line {key_node.start_mark.line + 1}")
            mapping[key] = plain(value_node, depth + 1)
        return mapping

    try:
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        if not isinstance(root, yaml.MappingNode):  # An empty file is refused too.
            raise InputError(f"{name} must hold lines like `epochs: 10`.")
        return plain(root, 0)
    except RecursionError:
        raise too_large from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"{name} is not valid YAML: {reason}") from error


def as_flags(values: Values) -> list[str]:
    """The flags that set these values."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            text = "null" if value is None else str(value)
            words += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
    return words


def command(script: str, *arguments: str) -> str:
    """A line to paste into a shell, which runs `train` or `evaluate` as this program was run."""
    running = Path(sys.argv[0])
    if running.name.startswith("svdvit-"):
        start = [str(running.with_name(f"svdvit-{script}"))]
    else:
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        path = Path(__file__).resolve().parent.with_name(f"{script}.py")
        start = [python, path.name if path.parent == Path.cwd() else str(path)]
    return quoted(*start, *arguments)


def quoted(*parts: object) -> str:
    """Words that a shell will read back as they are, whatever spaces or signs they hold."""
    words = list(map(str, parts))
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
