# A small SVD-ViT, from scratch on drawn shapes. There is nothing to download.
dataset: shapes
weights: none
variant: spc
layer: 2
image_size: 64
patch_size: 8
dim: 48
depth: 4
heads: 2
mlp_ratio: 2
augment: false
crop: 1.0
epochs: 12
warmup_epochs: 1
batch_size: 64
lr: 2e-3
precision: float32
