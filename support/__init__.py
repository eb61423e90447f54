"""The chores beneath the six scripts, one to a file. They import no script."""
