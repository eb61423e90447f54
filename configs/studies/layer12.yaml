# The collapse at layer 12 and its cure, with every block frozen. The last line is the rule that
# did best on validation images.
# Run on two AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
freeze: 12
layer: 12
seeds: [0, 1, 2]
dataset: [cub, cars]
runs:
  - {variant: cls}
  - {variant: mean, normalize: [false, true], baseline: true}
  - {variant: spc, signs: [solver, sum]}
  - {variant: spc, squared: true, normalize: [false, true]}
