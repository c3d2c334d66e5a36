"""The CPU time that a request or a streamed token costs the services, beside other gateways."""
