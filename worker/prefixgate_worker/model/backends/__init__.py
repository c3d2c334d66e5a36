"""The operations of a forward pass, once for each kind of device."""
