# Fine-tune the last block alone. The 11 frozen blocks see each photo once, and their output is
# cached (0.6 MB a photo), so an epoch runs one block in place of twelve.
freeze: 11
augment: false
epochs: 5
warmup_epochs: 1
batch_size: 32
lr: 8e-4  # The best of four pairs of rates on validation photos, for cls, mean and spc alike
head_lr: 2e-2
