# Keeps usage, and tenants made through the API: docker compose -f compose.yaml -f compose.database.yaml up
services:
  gateway:
    environment:
      PREFIXGATE_DATABASE_URL: postgresql://prefixgate@postgres:5432/prefixgate
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?run ./setup.sh first}
      PREFIXGATE_STATE_DIR: /state
    volumes:
      - journal:/state  # usage that the database has yet to take
    # Compose stops a service before those that it depends on, so the last usage is still written.
    depends_on:
      postgres: {condition: service_healthy}
    stop_grace_period: 55s  # That takes up to 5 s more.

  postgres:
    image: postgres:17  # Another major version cannot read this one's volume.
    restart: unless-stopped
    user: postgres
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 50s
    environment:
      POSTGRES_USER: prefixgate
      POSTGRES_DB: prefixgate
      POSTGRES_PASSWORD: *password
    volumes:
      - database:/var/lib/postgresql/data
      - database-socket:/var/run/postgresql  # Under podman, only root could write to a tmpfs here.
    healthcheck:
      # Over TCP: while it sets up a new volume, the image runs a temporary server on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefixgate]
      interval: 5s
      timeout: 5s
      start_period: 60s

volumes:
  database:
  database-socket:
  journal:  # A new volume takes its owner and mode from the image's /state.
