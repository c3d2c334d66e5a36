"""What operators write: options, the tenants file and the checkpoint."""
