"""gRPC: message classes without generated code, and the server that carries every protocol."""
