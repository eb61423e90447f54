# The bare command and its baseline, with few photos a class.
# Each folder has a slice's test photos, and the first 5, 15 or all training photos of each class by name.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
dataset: [few/cub-5, few/cub-15, few/cub-all, few/food101-5, few/food101-15, few/food101-all, few/cars-5, few/cars-15, few/cars-all]
variant: [cls, auto]
eval_every: 10
