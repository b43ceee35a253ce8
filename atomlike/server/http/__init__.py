"""What the server and the router share at the HTTP edge. Tied to no web framework."""
