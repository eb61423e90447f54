# The collapse at layer 12, on CUB-50 with every block frozen. The paper's method is `signs: first`.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/laptop.yaml
dataset: cub
first_classes: 50
freeze: 12
layer: 12
signs: first
seeds: [0, 1, 2]
runs:
  - {variant: cls}
  - {variant: mean}
  - {variant: spc, signs: [first, solver, sum]}
  - {variant: spc, squared: true}
