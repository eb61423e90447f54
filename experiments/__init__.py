"""Studies built on the six scripts. Run each as `python -m experiments.NAME --help`."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise SystemExit("error: the experiments draw with matplotlib: pip install matplotlib")
