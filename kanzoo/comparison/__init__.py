"""Trains KAN variants and their MLP baselines under equal conditions, and tests their differences."""
