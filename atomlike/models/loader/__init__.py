"""Reads a checkpoint, and builds one rank's share of the decoder from it."""
