# What dropping patches costs on CUB-50 and Food-10. On the whole data sets, the figures will differ.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
eval_every: 10
dataset: [cub, food101]
seeds: [0, 1, 2]
runs:
  - {variant: [cls, auto, foreground]}
  - {variant: central, baseline: true}
