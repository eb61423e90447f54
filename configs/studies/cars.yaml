# All of Cars, with every block frozen. Each readout has its best rate on Cars-40 in readouts.yaml.
config: configs/quick.yaml
dataset: cars
crop: 1
compare: [dataset]
seeds: [0, 1]
runs:
  - {variant: [whitened, covariance], baseline: true}
  - {variant: cls, head_lr: 4e-3, label_smoothing: 0}
  - {variant: subspace}
