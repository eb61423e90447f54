# The paper's schedule on CUB-50. That is a quarter of CUB, so a quarter of the batch gives the paper's
# 47 steps an epoch. Only seed 0 has been run.
# Give --keep-checkpoints, to have the models for experiments.foreground.
# Run on two cores: cls on Intel Xeon in float32, spc on AMD EPYC in bfloat16.
weights: augreg
signs: solver
dataset: cub
image_size: 96
batch_size: 32
eval_every: 5
seeds: [0, 1]
variant: [cls, spc]
