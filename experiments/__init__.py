"""Studies built on the six scripts. Run each as `python -m experiments.NAME --help`.

tables      a grid of runs over several seeds
report      paired comparisons of a grid's runs, or of any others
backgrounds Waterbirds and other folders that test for a shortcut
curves      a run's loss and accuracy
heatmaps    pictures of singular vectors and attention
foreground  how much of those falls on the object
fidelity    the randomized SVD against the exact one
benchmark   time and memory, against timm and against the script `plain`
tutorial    the tutorial's figures, from its own code
"""
