# Which tau for uneven classes? These folders hold only training photos of the slices. The last 8 of
# each class by name are scored, and every second class keeps only its first 2 or 6 for training. In
# food-5 the classes keep 70 and 5 in turn, and photos 71 to 100 are scored. In a -cut folder, every
# class is as small as the smallest.
# Run on two cores, most of them Intel Xeon, in float32.
config: configs/quick.yaml
variant: whitened
eval_every: 10
crop: 0.875
runs:
  - dataset: [uneven/cub-2, uneven/cub-6, uneven/cars-2, uneven/cars-6]
    logit_adjustment: [0, 1, 1.5, 2, 3]
  - dataset: [uneven/cub-2-cut, uneven/cub-6-cut, uneven/cars-2-cut, uneven/cars-6-cut]
    logit_adjustment: 0
  # These had no part in the choice.
  - {dataset: uneven/food-5, crop: 0, logit_adjustment: [0, 1.5]}
  - {dataset: uneven/food-5-cut, crop: 0, logit_adjustment: 0}
