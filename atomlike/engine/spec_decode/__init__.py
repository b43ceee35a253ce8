"""Speculative decoding: proposers make draft tokens, and the model verifies them."""
