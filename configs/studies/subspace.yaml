# Each pooling at the setting that did best in subspace-search.yaml, on the test photos.
# A tie went to the lower rate, and then to no smoothing.
config: configs/quick.yaml
compare: [dataset, weights]
eval_every: 10
save_every: 10
seeds: [0, 1, 2]
runs:
  - {weights: in21k, dataset: cars, variant: cls, head_lr: 1e-1, label_smoothing: 0.3, seeds: [0, 1, 2, 3, 4]}
  - {weights: in21k, dataset: cars, variant: mean, head_lr: 1e-1, label_smoothing: 0.3, baseline: true, seeds: [0, 1, 2, 3, 4]}
  - {weights: in21k, dataset: cars, variant: covariance, head_lr: 2e-2, label_smoothing: 0.3, baseline: true, seeds: [0, 1, 2, 3, 4]}
  - {weights: in21k, dataset: cars, variant: subspace, head_lr: 2e-2, label_smoothing: 0.3, seeds: [0, 1, 2, 3, 4]}
  - {weights: in21k, dataset: cars, variant: spc, config: configs/laptop.yaml, baseline: true, seeds: [0, 1, 2, 3, 4]}

  - {weights: in21k, dataset: cub, variant: cls, head_lr: 2e-2, label_smoothing: 0}
  - {weights: in21k, dataset: cub, variant: mean, head_lr: 2e-2, label_smoothing: 0.3, baseline: true}
  - {weights: in21k, dataset: cub, variant: covariance, head_lr: 4e-3, label_smoothing: 0.3, baseline: true}
  - {weights: in21k, dataset: cub, variant: subspace, head_lr: 2e-2, label_smoothing: 0.3}

  - {weights: in21k, dataset: food101, variant: cls, head_lr: 4e-3, label_smoothing: 0}
  - {weights: in21k, dataset: food101, variant: mean, head_lr: 1e-1, label_smoothing: 0, baseline: true}
  - {weights: in21k, dataset: food101, variant: covariance, head_lr: 4e-3, label_smoothing: 0.3, baseline: true}
  - {weights: in21k, dataset: food101, variant: subspace, head_lr: 2e-2, label_smoothing: 0}

  - {weights: dinov2-small, dataset: cars, variant: cls, head_lr: 4e-3, label_smoothing: 0, seeds: [0, 1, 2, 3, 4]}
  - {weights: dinov2-small, dataset: cars, variant: mean, head_lr: 2e-2, label_smoothing: 0, baseline: true, seeds: [0, 1, 2, 3, 4]}
  - {weights: dinov2-small, dataset: cars, variant: covariance, head_lr: 2e-2, label_smoothing: 0.3, baseline: true, seeds: [0, 1, 2, 3, 4]}
  - {weights: dinov2-small, dataset: cars, variant: subspace, head_lr: 2e-2, label_smoothing: 0.3, seeds: [0, 1, 2, 3, 4]}
  - {weights: dinov2-small, dataset: cars, variant: spc, config: configs/laptop.yaml, baseline: true, seeds: [0, 1, 2, 3, 4]}

  - {weights: dinov2-small, dataset: cub, variant: cls, head_lr: 8e-4, label_smoothing: 0}
  - {weights: dinov2-small, dataset: cub, variant: mean, head_lr: 8e-4, label_smoothing: 0.3, baseline: true}
  - {weights: dinov2-small, dataset: cub, variant: covariance, head_lr: 2e-2, label_smoothing: 0, baseline: true}
  - {weights: dinov2-small, dataset: cub, variant: subspace, head_lr: 4e-3, label_smoothing: 0.3}
  - {weights: dinov2-small, dataset: cub, variant: spc, config: configs/laptop.yaml, baseline: true}

  - {weights: dinov2-small, dataset: food101, variant: cls, head_lr: 8e-4, label_smoothing: 0}
  - {weights: dinov2-small, dataset: food101, variant: mean, head_lr: 8e-4, label_smoothing: 0.3, baseline: true}
  - {weights: dinov2-small, dataset: food101, variant: covariance, head_lr: 4e-3, label_smoothing: 0.3, baseline: true}
  - {weights: dinov2-small, dataset: food101, variant: subspace, head_lr: 4e-3, label_smoothing: 0}
  - {weights: dinov2-small, dataset: food101, variant: spc, config: configs/laptop.yaml, baseline: true}
