"""Loading and preprocessing of text, images, tables and time series."""
