# Which tau for uneven classes? docs/data.md says how to make these folders from training photos.
# Run at commit a4f9a15, on two cores, most of them Intel Xeon, in float32.
config: configs/quick.yaml
variant: whitened
eval_every: 10
save_every: 10
crop: 0.875
runs:
  - dataset: [uneven/cub-2, uneven/cub-6, uneven/cars-2, uneven/cars-6]
    logit_adjustment: [0, 1, 1.5, 2, 3]
  - dataset: [uneven/cub-2-cut, uneven/cub-6-cut, uneven/cars-2-cut, uneven/cars-6-cut]
    logit_adjustment: 0
  # These had no part in the choice.
  - {dataset: uneven/food-5, crop: 0, logit_adjustment: [0, 1.5]}
  - {dataset: uneven/food-5-cut, crop: 0, logit_adjustment: 0}
