# The paper's regime, cut short and at a smaller size: every block learns, from random crops.
# The recipe is untuned. Its smoothing suited cars with in21k in subspace-search.yaml.
weights: augreg
dataset: cars
image_size: 128
epochs: 5
warmup_epochs: 0.5
batch_size: 16
head_lr: 2e-3
label_smoothing: 0.3
compare: [dataset]
seeds: [0, 1, 2]
runs:
  - {variant: [cls, spc]}
  - {variant: mean, baseline: true}
  # The subspace's features are far shorter than [CLS], so its head has the rate from that search.
  - {variant: subspace, head_lr: 2e-2}
