# The best backbone, layer and logit adjustment that we found for foreground on Waterbirds' validation photos.
# Make the folder with `python -m experiments.backgrounds`, and run this from the data folder.
# Run on AMD EPYC cores, one to a run, in bfloat16.
config: configs/quick.yaml
eval_every: 10
save_every: 10
dataset: waterbirds
weights: augreg
logit_adjustment: 1
seeds: [0, 1, 2]
variant: foreground
layer: 6
