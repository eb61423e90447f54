# What the paper lacks: plain pooling in the SVD's place, and SPC with every sign fixed.
# The runs that Table 2 has too are not repeated, if that grid has run into the same --out.
weights: augreg  # timm's ImageNet-21k weights, and so probably the paper's
dataset: [cub, aircraft, cars, food101, cifar100]
runs:
  - {variant: cls}
  - {variant: mean, layer: [9, 10, 11], baseline: true}
  - {variant: spc, layer: [9, 10, 11], signs: [first, sum]}
