"""The training jobs and their tasks. A task combines a model, its data, a loss and metrics."""
