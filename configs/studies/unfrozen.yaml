# Models for experiments.foreground. Two blocks below SPC learn, so the singular vectors
# can change. Run it with --keep-checkpoints.
# Run at commit a4f9a15, on two AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
dataset: cub
freeze: 9
epochs: 3
runs:
  - {variant: cls}
  - {variant: mean, baseline: true}
  - {variant: spc}
