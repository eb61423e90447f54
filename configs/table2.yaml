# The paper's Table 2: 14 models on five data sets, with the default recipe.
weights: augreg  # timm's ImageNet-21k weights, and so probably the paper's
dataset: [cub, aircraft, cars, food101, cifar100]
runs:
  - variant: cls
    paper: [84.50, 77.86, 89.03, 89.68, 86.88]
  - variant: cls8
    paper: [84.64, 76.27, 88.60, 89.54, 86.79]
  - variant: spc
    layer: [9, 10, 11]
    paper:  # a row per data set, a column per layer
      - [85.85, 85.61, 86.74]
      - [78.61, 79.27, 80.68]
      - [89.80, 88.31, 89.79]
      - [89.86, 89.64, 89.66]
      - [87.32, 87.42, 87.09]
  - variant: spc+ssva
    layer: [9, 10, 11]
    paper:  # a row per data set, a column per layer
      - [86.47, 86.54, 86.37]
      - [79.45, 79.84, 79.63]
      - [89.65, 89.40, 89.70]
      - [89.86, 89.68, 90.07]
      - [88.05, 87.72, 87.80]
  - variant: spc+idrsvd
    layer: [9, 10, 11]
    paper:  # a row per data set, a column per layer
      - [85.40, 86.33, 86.45]
      - [79.45, 78.46, 79.93]
      - [89.03, 88.22, 89.43]
      - [89.95, 89.75, 89.56]
      - [87.16, 86.83, 87.40]
  - variant: spc+ssva+idrsvd
    layer: [9, 10, 11]
    paper:  # a row per data set, a column per layer
      - [86.18, 87.02, 86.30]
      - [77.74, 78.82, 78.10]
      - [89.58, 89.85, 89.77]
      - [90.02, 89.75, 90.02]
      - [87.29, 87.60, 87.66]
