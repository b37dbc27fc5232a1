"""One file for each package that the hook knows, under that package's name. imports.py finds them."""
