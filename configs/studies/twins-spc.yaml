# CUB-50's test birds on their own backgrounds and on Waterbirds', with block 12 learning. Make the
# folder with `python -m experiments.backgrounds --twins --first-classes 50`.
# The recorded runs of spc all have `signs: sum`, and `in21k`. The others have not been run.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/laptop.yaml
dataset: data/twins
weights: [augreg-small, in21k]
eval_every: 5
min_steps: 0
calibrate: false  # It changes no answer.
seeds: [0, 1, 2]
runs:
  - {variant: cls}
  - {variant: mean, baseline: true}
  - {variant: spc, signs: [first, sum]}
