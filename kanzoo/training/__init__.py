"""The training loop and its components: optimizers, checkpoints, metrics and distributed training."""
