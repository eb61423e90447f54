# The paper's main result: [CLS] against SPC at layer 11, on CUB. It needs a GPU, and has not been run.
# The first two lines are Table 1's too, and are not repeated if that grid has run into the same --out.
weights: augreg  # timm's ImageNet-21k weights, and so probably the paper's
dataset: cub
seeds: [0, 1, 2]
runs:
  - {variant: cls, paper: 84.50}
  - {variant: spc, paper: 86.74}
  # The paper has neither of these: every sign fixed, and a plain mean in the SVD's place.
  - {variant: spc, signs: sum}
  - {variant: mean, baseline: true}
