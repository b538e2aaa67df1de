"""TensorFlow Serving's REST and gRPC APIs, without TensorFlow."""
