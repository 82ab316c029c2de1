# The defaults: 0.8M parameters on the language reference that comes with Python. About a minute on two cores, offline.
{}
