"""The engine process: it schedules requests into steps, and turns the workers' tokens into outputs.

Start at `loop.py`. Only `main.py` leads to torch, so the tests can run the rest over a simulated worker.
"""
