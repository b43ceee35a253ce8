"""The HTTP stack that the server and the router share: a FastAPI app on uvicorn.

    app.py         `HttpApp`, the FastAPI app. Start here: its docstring shows a whole service.
    request.py     `RawRequest`, which a handler receives: the unparsed body, the caller and the event stream.
    responses.py   JSON replies, error replies and server-sent event streams.
    middleware.py  The request's id, the origin and key checks and the body limit, which run ahead of routing.
    metrics.py     Counts of refusals and endings, and the latency of whole requests.
    openapi.py     The OpenAPI schema of routes whose types are msgspec types.
    listener.py    Runs an app on uvicorn.

The other modules import no web framework, so a command can use them before it makes the slow imports.

    auth.py        API keys.
    errors.py      The JSON body of an error.
    limits.py      The largest and the slowest request.
    origins.py     Which web pages may use the service.
    process.py     Stop signals, background tasks and the limit on open files.
    request_log.py A request's id and its lines in the log.
    sockets.py     Listening sockets.
"""
