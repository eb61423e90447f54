# Which readout should quick.yaml have? Three rates for each, on validation photos of the slices.
# Run on two Intel Xeon cores in float32, but augreg on AMD EPYC in bfloat16.
config: configs/quick.yaml
val_fraction: 0.25
eval_every: 10
crop: 0.875
logit_adjustment: 0
dataset: [cars, cub, food101]
runs:
  - {variant: cls, head_lr: [8e-4, 4e-3, 2e-2], label_smoothing: 0}
  - {variant: [covariance, subspace, whitened], head_lr: [5e-3, 2e-2, 8e-2]}
  - {weights: augreg, dataset: cars, variant: cls, head_lr: [8e-4, 4e-3, 2e-2], label_smoothing: 0}
  - {weights: augreg, dataset: cars, variant: [covariance, subspace, whitened], head_lr: [5e-3, 2e-2, 8e-2]}
