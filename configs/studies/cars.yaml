# All of Cars, with every block frozen and each variant at its default rate.
# It needs Stanford Cars with each photo cut to its box plus 16 pixels, and squeezed to 224 × 224.
# Run on AMD EPYC cores, one to a run, in float32.
config: configs/quick.yaml
dataset: cars
crop: 1
eval_every: 10
seeds: [0, 1]
runs:
  - {variant: cls}
  - {variant: [covariance, subspace, whitened]}
  - {variant: attentive, baseline: true}
