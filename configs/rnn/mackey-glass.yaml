# The defaults: a KAN GRU that forecasts a generated Mackey-Glass series. Under a minute on two cores, offline.
{}
