# Our own variants on Waterbirds, with every block frozen, from all the training photos and from 200.
# Make the folders with `python -m experiments.backgrounds --studies`.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
eval_every: 10
dataset: [data/waterbirds, data/waterbirds-200]
seeds: [0, 1, 2]
runs:
  - {variant: [cls, attentive, whitened, auto, foreground]}
  - {variant: central, baseline: true}
