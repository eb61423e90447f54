# All of Cars, with every block frozen. Each readout has its best rate on Cars-40 in readouts.yaml,
# which is the same for both backbones.
config: configs/quick.yaml
dataset: cars
weights: [dinov2-small, augreg]
crop: 1
compare: [dataset, weights]
seeds: [0, 1]
runs:
  - {variant: [whitened, covariance], baseline: true}
  - {variant: cls, head_lr: 4e-3, label_smoothing: 0}
  - {variant: subspace}
