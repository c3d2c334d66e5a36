"""What the worker answers: gRPC handlers, reports and metrics."""
