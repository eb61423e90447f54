# What a folder of your own gets by default. Every block is frozen, and sees each photo once; their
# output is cached (0.4 MB a photo), and only the head learns, at the rate that suits the variant.
weights: dinov2-small
variant: auto  # cls, unless a readout of the patches clearly beats it in cross-validation
freeze: 12
augment: false
crop: 0
epochs: 10
warmup_epochs: 1
eval_every: 5
batch_size: 32
logit_adjustment: 1.5
