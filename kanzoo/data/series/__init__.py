"""Time series: their time columns, steps, splits and windows."""
