"""Studies built on the six scripts. Run each as `python -m experiments.NAME --help`."""
