# Keeps the cache in a volume, through `down` and `up`: docker compose -f compose.yaml -f compose.store.yaml up
services:
  cache-service:
    environment:
      PREFIXGATE_KV_STORE: /store
      PREFIXGATE_KV_STORE_BYTES: ${PREFIXGATE_KV_STORE_BYTES:-20GiB}
      PREFIXGATE_TENANTS: /etc/prefixgate/tenants/tenants.yaml
    volumes:
      - ./tenants:/etc/prefixgate/tenants:ro
      - store:/store
    depends_on: [redis]

  worker:
    environment:
      PREFIXGATE_KV_STORE: /store
    volumes:
      - store:/store
    # Compose stops a service before those that it depends on, so the last writes are still listed.
    depends_on: [cache-service]
    stop_grace_period: 80s  # It drains for up to 30 s, flushes for as long, and sends its last spans.

volumes:
  store:  # A new volume takes its owner and mode from the image's /store.
