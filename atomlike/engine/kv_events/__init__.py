"""Publishes what the prefix cache and the offload tiers store and evict, for routers to go by.

recorder.py   Notes the changes on the step loop, as cheaply as it can.
publisher.py  Turns them into vLLM's events and sends them, in a thread.
replay.py     Keeps the latest batches, and answers subscribers that have missed some.
sockets.py    Checks the endpoints and opens them.
"""
