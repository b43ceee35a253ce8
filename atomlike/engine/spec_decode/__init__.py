"""Speculative decoding: proposers or drafters make draft tokens, and the model verifies them."""
