# A stronger recipe for the plain ViT, after github.com/bwconrad/vit-finetune: SGD with momentum,
# batch 128, and a cosine schedule of 5,000 steps, of which 500 warm up. It reports 92.89 on
# CIFAR-100 and 90.67 on Food-101, where the paper's baseline has 86.88 and 89.68. Those two figures
# are each run's best epoch on the test photos, and we report the last. It tests on the whole photo.
#
# NOT RUN AT FULL SIZE here. The values below give about those steps on CIFAR-100. For the others:
#   food101         --lr 0.03 --epochs 9 --warmup-epochs 0.85
#   cub             --epochs 106 --warmup-epochs 10.6     (these three have no published rate:
#   aircraft        --epochs 94 --warmup-epochs 9.4        tune it with --val-fraction)
#   cars            --epochs 78 --warmup-epochs 7.8
dataset: cifar100
optimizer: sgd
crop: 0
momentum: 0.9
lr: 0.01
epochs: 13
warmup_epochs: 1.3
