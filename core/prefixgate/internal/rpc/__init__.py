"""gRPC: servers, channels and the calls between the services."""
