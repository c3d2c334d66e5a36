"""What the services must agree on about blocks: their names, who loses them, and where they go."""
