"""The types of the generating routes' replies and stream events, from which the OpenAPI schema is made.

The reply writers in `routes/` build plain dicts, and insert JSON that was encoded earlier, because that is
faster for each token. tests/server/test_openapi.py checks real replies against these types.

A field whose default is `UNSET` is left out of replies that it does not apply to.
"""
