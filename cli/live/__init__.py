"""The live view's two processes: the screen is the client, and the engine is the server."""
