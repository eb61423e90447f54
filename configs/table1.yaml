# The paper's Table 1: where should SPC go? CUB-200-2011, with the default recipe.
weights: augreg  # timm's ImageNet-21k weights, and so probably the paper's
signs: first  # the paper's method, even at layer 12, where our default is another
dataset: cub
runs:
  - variant: [cls, cls8]
    paper: [84.50, 84.64]
  - variant: spc
    layer: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]
    paper: [84.09, 84.54, 85.14, 84.73, 84.97, 84.98, 85.05, 85.35, 85.92, 85.85, 85.61, 86.74, 42.18]
