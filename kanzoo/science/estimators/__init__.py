"""KANs for tabular data: column encoding, smoothing parameter selection, and the scikit-learn estimators."""
