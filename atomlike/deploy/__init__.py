"""Reads, plans, launches and renders recipes, which are YAML files that describe a deployment."""
