"""The backend that needs only torch. It runs anywhere, and the others are checked against it."""
