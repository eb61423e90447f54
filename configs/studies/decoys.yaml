# The title's question, with nothing to download: does SPC rely less on a misleading background?
# The recorded runs of spc all have `signs: sum`. The others have not been run.
# Run on two AMD EPYC cores, in float32.
config: configs/demo.yaml
dataset: decoys
eval_every: 12
seeds: [0, 1, 2]
runs:
  - {variant: cls}
  - {variant: mean, baseline: true}
  - {variant: spc, signs: [first, sum]}
  - {variant: foreground}
