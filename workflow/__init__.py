"""Chores that need a model or a `Split`, one to a file. train.py and evaluate.py call them.

defaults          merges the paper's recipe, the defaults and what the user gave
earlier_run       takes over the pooling and the head of --weights RUN
resuming          finds the run that --resume means, and opens it
run_folder        a run's folder and the files in it
origin            hashes of the code and the weights that made a run
splits            which photos a run learns from, and which it scores
unseen            which photos evaluate.py scores
leakage           whether a model has learned a photo
token_cache       computes the frozen part of a model only once
cross_validation  decides whether `--variant auto` reads the patches
labelling         prints and draws evaluate.py's labels and scores
"""
