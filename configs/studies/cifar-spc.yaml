# All of CIFAR-100, with block 12 learning. Two epochs of it are more steps than five of Cars.
# Run at commit a4f9a15, on two Intel Xeon cores, in float32.
config: configs/laptop.yaml
dataset: cifar100_png  # in the working folder, not in --data-dir
weights: augreg
crop: 1
image_size: 96
epochs: 2
eval_every: 2
seeds: [0, 1, 2]
variant: [cls, mean, spc]
