# The demo's small model from scratch, with SPC at every layer.
config: configs/demo.yaml
seeds: [0, 1, 2]
runs:
  - {variant: cls}
  - {variant: mean, layer: 3, baseline: true}
  - {variant: spc, layer: [0, 1, 2, 3, 4]}
