# The same small search for each pooling, on validation photos, with every block frozen.
config: configs/quick.yaml
val_fraction: 0.25
eval_every: 10
save_every: 10
weights: [in21k, dinov2-small]
dataset: [cars, cub, food101]
head_lr: [4e-3, 2e-2, 1e-1]
label_smoothing: [0, 0.3]
runs:
  - {variant: [cls, mean, covariance, subspace]}
  # The length of these features depends on the weights, so they get a wider range of rates.
  - {variant: [cls, mean], head_lr: [8e-4, 5e-1]}
