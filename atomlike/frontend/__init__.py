"""Prompts in, text out: the path that `LLM`, `AsyncLLM` and the server all take to the engine."""
