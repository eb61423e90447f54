# CUB-50's test birds on their own backgrounds and on Waterbirds', with every block frozen. Make the
# folder with `python -m experiments.backgrounds --twins`, and run this from the data folder.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
eval_every: 10
dataset: twins
seeds: [0, 1, 2]
runs:
  - {variant: [cls, attentive, whitened, auto, foreground]}
  - {variant: central, baseline: true}
