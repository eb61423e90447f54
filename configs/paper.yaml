# The recipe that the named data sets get anyway. It is the paper's, but for the weights, which
# --weights augreg puts right. Name this file to train a folder of your own with it, in place of
# quick.yaml. A folder's photos are still used whole and unmirrored: add --crop 0.875 --augment
# --logit-adjustment 0 to treat them as the paper's data sets are treated.
weights: in21k
variant: spc
freeze: 0
epochs: 50
warmup_epochs: 5
batch_size: 128
optimizer: adam
lr: 1e-4
