# Ways to pool at layer 12, with every block frozen. Compared on validation images.
config: configs/laptop.yaml
freeze: 12
layer: 12
val_fraction: 0.25
seeds: [0, 1, 2]
dataset: [cars, cub]
runs:
  - {variant: cls}
  - {variant: mean, normalize: [false, true], baseline: true}
  - {variant: spc}
  - {variant: spc, squared: true, normalize: [false, true]}
  - {variant: spc, squared: true, drop: true}
  - {variant: spc, squared: true, normalize: true, center: true}
  - {variant: spc, squared: true, normalize: true, sigma: true}
  - {variant: mean, normalize: true, masked: true}
