"""What every service process needs: its life cycle, logs, metrics and HTTP ports."""
