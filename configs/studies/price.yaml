# What dropping patches costs on the three slices, and what the default gains there.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
eval_every: 10
dataset: [cub, food101, cars]
seeds: [0, 1, 2]
runs:
  - {variant: [cls, auto, foreground]}
  - {variant: central, baseline: true}
