"""The limits that hold over all gateways: requests and tokens a minute, and requests at once."""
