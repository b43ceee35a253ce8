"""Runs plans on one rank's device: the model runners, their inputs, the KV pools and the sampler."""
