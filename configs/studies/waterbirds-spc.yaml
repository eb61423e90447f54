# The paper's question: does SPC rely less on the background than [CLS] does? Block 12 and the head
# learn. Make the folder with `python -m experiments.backgrounds`.
# The recorded runs of spc all have `signs: sum`. The others have not been run.
# Run on AMD EPYC cores, in bfloat16.
config: configs/laptop.yaml
dataset: data/waterbirds
epochs: 3  # That is twice as many steps as the recipe's five epochs take on CUB-50.
eval_every: 3
min_steps: 0
calibrate: false  # It changes no answer.
seeds: [0, 1, 2]
runs:
  - {variant: cls}
  - {variant: mean, baseline: true}
  - {variant: spc, signs: [first, sum]}
