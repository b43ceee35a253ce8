"""Models as data: families/ turns config.json into a spec, and loader/ builds the one decoder from a spec.

docs/models.md shows how to add a family.
"""
