"""Chores that any program might have, one to a file. They take paths, lists, dictionaries and
tensors, and import none of the six scripts."""
