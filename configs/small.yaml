# The paper's main experiment, small enough for a CPU: [CLS] against SPC at layer 11, with every block
# learning. The model has a quarter of ViT-B/16's weights, and the data are a quarter of CUB. So a
# quarter of the batch gives the paper's 47 steps an epoch. The rest is the paper's recipe.
weights: augreg-small
dataset: cub
first_classes: 50
batch_size: 32
eval_every: 10
seeds: [0, 1, 2, 3, 4]
runs:
  - {variant: cls, paper: 84.50}
  - {variant: spc, paper: 86.74}
  - {variant: mean, baseline: true, seeds: [0, 1, 2]}  # a control, with no SVD
