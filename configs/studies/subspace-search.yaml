# The same small search for each pooling, on validation photos, with every block frozen.
config: configs/quick.yaml
val_fraction: 0.25
eval_every: 10
save_every: 10
weights: [dinov2-small, in21k]
dataset: [cars, cub, food101]
variant: [cls, mean, covariance, subspace]
head_lr: [8e-4, 4e-3, 2e-2]
label_smoothing: [0, 0.3]
