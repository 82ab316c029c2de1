"""Image sources, splits, statistics and augmentation."""
