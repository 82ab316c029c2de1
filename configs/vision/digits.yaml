# The defaults: a small ConvKAN on scikit-learn's 8x8 digits. Under a minute on two cores, offline.
{}
