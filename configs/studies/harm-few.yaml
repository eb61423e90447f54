# SPC with few, small photos: a fifth of the training photos to learn from, and the rest to score.
config: configs/laptop.yaml
image_size: 112
val_fraction: 0.8
dataset: food101
variant: [cls, spc]
seeds: [0, 1, 2]
