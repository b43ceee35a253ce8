"""The router spreads requests over several servers, which it calls its workers.

The workers are either plain servers, or the prefill and decode servers of P/D (prefill/decode
disaggregation). If a worker fails, the request moves to another one, even in the middle of a stream.

    app.py                The routes, the metrics and shutdown.
    forwarder.py          Takes one request through prefill, decode and any failovers.
    retries.py            Decides whether a request may go to another worker.
    failures.py           The ways in which a call fails, and whose fault each is.
    broadcast.py          Sends a request, such as /start_profile, to every worker.
    worker_pool.py        The workers, their health checks and the HTTP calls to them.
    policy.py             Chooses among the healthy workers.
    kv_index.py           Follows the workers' KV events, and looks prompts up for the policy `kv_aware`.
    kv_mirror.py          The blocks that one replica holds, and a prompt's hit among them.
    stream_tracker.py     Records what a stream has delivered, so that another worker can resume it.
    responses_tracker.py  Adds what a stream of /v1/responses needs to that.
    body.py               What the router reads from a request's JSON, and changes in it.
    headers.py            The headers that are passed on.
"""
