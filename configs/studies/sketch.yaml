# A sketch with no spare columns, where a learned one has a chance to matter.
config: configs/laptop.yaml
seeds: [0, 1, 2]
dataset: cars
runs:
  - {variant: cls}
  - {variant: spc, sketch_size: 8, iterations: [0, 2], baseline: true}
  - {variant: spc+idrsvd, sketch_size: 8, iterations: [0, 2]}
