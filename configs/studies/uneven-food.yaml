# quick.yaml on uneven classes that had no part in choosing its tau. docs/results.md describes the folders.
config: configs/quick.yaml
eval_every: 10
save_every: 10
runs:
  - {dataset: uneven/food-5, logit_adjustment: [0, 1.5]}
  - {dataset: uneven/food-5-cut, logit_adjustment: 0}
