"""The HTTP server, a client of `AsyncLLM`. It imports no torch.

A request takes this path:

    app                the FastAPI app, on the stack in `http/` that the router shares
    stored_responses   on /v1/responses only, replaces the ids in the body with the items that they name
    preprocess_pool    runs the next step on the event loop, or in another process if the request is large
    routes/            parse the body (`body`, `fields`), and tokenize and check it (`prompts`, `prepared`)
    handler            submits it to the engine, and passes the output to the route's `ReplyWriter`

`schemas/` has the types of the replies, and `lifecycle` starts and stops it all.
"""
