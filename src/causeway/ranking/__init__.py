"""`causeway eval`: the checkpoints of a training run, ranked on a test set."""
