"""/v1/responses, OpenAI's route for agents.

    request.py       The request's fields.
    tools.py         Presents tools of each type to the model as functions.
    history.py       Turns items into chat messages.
    preparation.py   Makes the engine's request.
    writer.py        Writes the reply, whole or as events.
    items.py         The items of the output, and their events.
    custom_input.py  Reads a custom tool's text out of its arguments.
    spans.py         Finds the tokens behind a piece of output.

Nothing here keeps any state. `server/stored_responses.py` resolves the ids in a request before it gets here.
"""
