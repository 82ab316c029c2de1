"""Hugging Face transformers models with KAN blocks: configs, models, loading and weight importers."""
