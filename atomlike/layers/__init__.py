"""The decoder's building blocks. They do their math only through `Ops`, so that mono can record it.

In shapes, T is the step's number of tokens, and head counts and intermediate sizes are this rank's share.
"""
