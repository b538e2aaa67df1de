"""HTTP: the server, the ASGI adapter, and the routes that both lead to."""
