# The demo's small model from scratch, for half as long, with SPC at every layer.
# Run on two AMD EPYC cores, in float32.
config: configs/demo.yaml
epochs: 6
seeds: [0, 1, 2]
runs:
  - {variant: cls}
  - {variant: mean, layer: 3, baseline: true}
  - {variant: spc, layer: [0, 1, 2, 3, 4]}
