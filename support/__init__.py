"""The chores beneath the six scripts, one to a file. They import no script but svdvit.

Everything here is internal: a later release may move or change any name.
"""
