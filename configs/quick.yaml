# For your own photos on a CPU. Every block is frozen, and sees each photo once; their output is
# cached (0.4 MB a photo), and only the head learns. docs/results.md gives the reason for each choice.
weights: dinov2-small
variant: whitened
freeze: 12
layer: 12  # only for --variant mean
stop_gradient: true  # No block learns, so the readout needs no backward pass.
augment: false
crop: 0
epochs: 10
warmup_epochs: 1
eval_every: 5
save_every: 5
batch_size: 32
head_lr: 2e-2
label_smoothing: 0.3
logit_adjustment: 1.5
