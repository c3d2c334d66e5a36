"""Internal: generated stubs of the calls between the services."""
