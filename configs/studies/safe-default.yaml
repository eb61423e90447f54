# Which default is safe? This scores only validation photos, and training photos of the slices. Make the
# folders with `python -m experiments.backgrounds --studies --cars-on-food`, and run it from the data folder.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
eval_every: 10
dataset: [cars-on-food, waterbirds-val-200-1, waterbirds-val-200-2, waterbirds-val-200-3, waterbirds-val-200-4, waterbirds-val-200-5]
runs:
  - {variant: [cls, auto]}
  - {variant: whitened, whitened_share: [1, 0.5]}
