"""A worker for NVIDIA Dynamo, built on Dynamo's runtime API and on the public `AsyncLLM`.

Dynamo's frontend applies the chat template, tokenizes, detokenizes and parses. The worker gets token ids and
returns token ids.
"""
