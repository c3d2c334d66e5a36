"""The benchmark of `make test-gpu`."""
