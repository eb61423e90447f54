# SPC on DINOv2, at the laptop recipe's rates and at a quarter of them.
# Run on two AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
weights: dinov2-small
dataset: cars
seeds: [0, 1, 2]
runs:
  - {variant: [cls, spc]}
  - {variant: [cls, spc], lr: 2e-4, head_lr: 5e-3}
