"""Internal: code that the services share. Any of it may change in any release."""
