"""Text generation: requests, the engine with continuous batching, output text and chat."""
