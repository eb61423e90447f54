# The central crop against the whole photo, on validation photos of the slices.
# Run on two Intel Xeon cores, in float32.
config: configs/quick.yaml
variant: whitened
val_fraction: 0.25
eval_every: 10
logit_adjustment: 0
dataset: [cars, cub, food101]
crop: [0.875, 0]
