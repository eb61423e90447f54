# The head's rate for each readout on all of Cars, on validation photos.
config: configs/quick.yaml
dataset: cars
crop: 1
val_fraction: 0.25
eval_every: 10
save_every: 10
logit_adjustment: 0
runs:
  - {variant: [whitened, subspace, covariance], head_lr: [2e-2, 6e-2]}
  - {variant: cls, head_lr: [1.3e-3, 4e-3], label_smoothing: 0}
