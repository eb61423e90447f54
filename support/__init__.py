"""The chores behind the six scripts, one to a file. A learner can skip them all.

Everything here is internal: a later release may move or change any name.
"""
