"""Text sources, tokenizers, the token cache and training windows."""
