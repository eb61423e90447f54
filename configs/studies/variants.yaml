# The paper's variants and `mean` at layer 11 on CUB-50, with the laptop recipe.
# These runs fix every sign, which is not the paper's method.
# Run on two AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
seeds: [0, 1, 2]
dataset: cub
first_classes: 50
signs: sum
runs:
  - {variant: cls}
  - {variant: [mean, spc], baseline: true}
  - {variant: [spc+ssva, spc+idrsvd, spc+ssva+idrsvd]}
