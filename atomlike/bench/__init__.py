"""The load generator, and benchmark cells, which start a recipe, load it and check the figures."""
