# All of Cars, with block 12 learning. The photos are halved, so that two cores fill the cache in 20 minutes.
# Run on two AMD EPYC cores, in float32.
config: configs/laptop.yaml
dataset: cars
weights: augreg
crop: 1
image_size: 112
eval_every: 5
seeds: [0, 1, 2]
runs:
  - {variant: [cls, mean, spc, spc+ssva+idrsvd]}
