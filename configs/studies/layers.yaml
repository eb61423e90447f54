# SPC at layers 9 to 12, each against a plain ViT with the same blocks frozen.
# Run on two AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
dataset: cars
variant: [cls, spc]
runs:
  - {layer: 9, freeze: 9}
  - {layer: 10, freeze: 10}
  - {layer: 11, freeze: 11, seeds: [0, 1, 2]}
  - {layer: 12, freeze: 12, seeds: [0, 1, 2]}
