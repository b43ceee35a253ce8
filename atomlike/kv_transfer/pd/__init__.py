"""Prefill/decode (P/D) disaggregation: moves a prompt's KV cache from one server to another.

                      prefill server   decode server
    engine process    producer.py      consumer.py      both behind connector.py
    each rank         sender.py        receiver.py      both behind endpoint.py

Prefill holds a computed prompt under a lease and returns a ticket (ticket.py). Decode claims the ticket,
allocates blocks and asks for the KV over a TCP side channel (messages.py). Each prefill rank
works out which bytes each decode rank needs (planner.py) and writes them through a transport.
"""
