# CIFAR-100 at the weights' own 224 pixels, with block 12 learning, scored on all 10,000 test photos.
# To fit into two hours on two cores, it has one seed and a third of the training photos.
# Run on AMD EPYC cores, one thread to a run, in float32.
config: configs/laptop.yaml
dataset: cifar100_third  # in the working folder, not in --data-dir
weights: augreg
crop: 1
epochs: 2  # four times as many steps as the recipe takes on CUB-50
eval_every: 2
calibrate: false  # It changes no answer, and would score every photo twice.
runs:
  - {variant: cls, paper: 86.88}
  - {variant: mean, baseline: true}
  - {variant: spc, paper: 87.09}
