# The paper's regime, cut short: every block learns, from random crops, with the solver's signs.
# These are models for experiments.foreground, so run it with --keep-checkpoints.
# Run on two AMD EPYC cores, in bfloat16.
weights: augreg
dataset: cub
epochs: 2
warmup_epochs: 0.5
eval_every: 2
batch_size: 16
head_lr: 2e-3
runs:
  - {variant: cls}
  - {variant: spc, signs: solver}
