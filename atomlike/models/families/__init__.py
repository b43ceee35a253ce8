"""A family is a function from config.json to a `ModelSpec`. models/registry.py lists the families."""
