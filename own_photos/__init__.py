"""The classifier for a user's own photos. None of this is needed to follow the paper."""
