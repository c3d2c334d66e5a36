# Gives the worker a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  worker:
    build: {target: worker}
    environment: {PREFIXGATE_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
