"""AdminService: its requests, its replies and its handlers."""
