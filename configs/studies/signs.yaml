# Which sign rule should be the default? Decided on validation images.
config: configs/laptop.yaml
val_fraction: 0.25
seeds: [0, 1, 2]
dataset: [cars, cub]
runs:
  - {variant: spc, signs: skew, baseline: true}
  - {variant: spc, signs: [peak, sum, solver]}
