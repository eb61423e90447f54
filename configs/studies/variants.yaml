# The paper's variants and `mean` at layer 11, with the laptop recipe.
# Run on two AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
seeds: [0, 1, 2]
dataset: [cub, cars, food101]
runs:
  - {variant: cls}
  - {variant: [mean, spc], baseline: true}
  - {variant: [spc+ssva, spc+idrsvd, spc+ssva+idrsvd]}
