"""Table files: reading their cells, inferring a schema, parsing values and writing CSV."""
