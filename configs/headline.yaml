# The paper's main result: [CLS] against SPC at layer 11, on CUB. It needs a GPU, and has not been run.
# These runs are Table 1's too, and are not repeated if that grid has run into the same --out.
weights: augreg  # timm's ImageNet-21k weights, and so probably the paper's
eval_every: 10
save_every: 10
dataset: cub
seeds: [0, 1, 2]
variant: [cls, spc]
paper: [84.50, 86.74]
