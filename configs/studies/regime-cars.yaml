# Models for experiments.foreground, so run it with --keep-checkpoints. Every block learns, from random
# crops, but for too few epochs to compare accuracies.
# Run at commit a4f9a15, on two Intel Xeon cores, in float32.
weights: augreg
dataset: cars
image_size: 128
epochs: 4
warmup_epochs: 1
eval_every: 2
batch_size: 16
lr: 3e-5  # about the paper's 1e-4 times √(16 / 128), for the smaller batch. At 1e-4, spc stalls
head_lr: 2e-3
label_smoothing: 0.3
seeds: [0, 1, 2]
runs:
  - {variant: [cls, spc]}
  - {variant: mean, baseline: true}
