# The laptop recipe's learning rates, tried equally for the method and its controls.
config: configs/laptop.yaml
val_fraction: 0.25
dataset: [cars, cub]
variant: [cls, mean, spc]
runs:
  - {lr: 2e-4, head_lr: 5e-3}
  - {lr: 4e-4, head_lr: 1e-2}
  - {lr: 8e-4, head_lr: 2e-2}
  - {lr: 1.6e-3, head_lr: 4e-2}
