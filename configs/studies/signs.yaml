# Which sign rule should be the default? Decided on validation images.
config: configs/laptop.yaml
lr: 2e-4
head_lr: 5e-3
val_fraction: 0.25
seeds: [0, 1, 2]
dataset: [cars, cub]
variant: spc
runs:
  - {signs: skew, baseline: true}
  - {signs: [peak, sum, solver]}
  - {layer: 12, freeze: 12, signs: skew, baseline: true}
  - {layer: 12, freeze: 12, signs: [peak, sum, solver]}
