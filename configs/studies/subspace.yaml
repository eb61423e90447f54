# Each pooling at the setting that did best in subspace-search.yaml, on the test photos.
config: configs/quick.yaml
compare: [dataset, weights]
seeds: [0, 1, 2]
runs:
  # SPC has a block to train above it, so it keeps the laptop recipe.
  - {config: configs/laptop.yaml, variant: spc, weights: [in21k, dinov2-small], dataset: cars, seeds: [0, 1, 2, 3, 4]}
  - {config: configs/laptop.yaml, variant: spc, weights: [in21k, dinov2-small], dataset: [cub, food101]}
