"""The front end: everything between a caller and the engine's process. It imports no torch.

`InputProcessor` turns a prompt into a request, `EngineClient` sends it to the engine, and `OutputProcessor`
turns the engine's tokens into text. `AsyncLLM` joins them, and `LLM` and the server are built on it.
"""
