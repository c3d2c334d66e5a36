#!/bin/sh
# Makes what the compose files need and is missing: secrets in .env, and a tenant named starter.
set -eu
cd "$(dirname "$0")"

random() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

(umask 077 && touch .env)
[ -z "$(tail -c1 .env)" ] || echo >> .env
for name in PREFIXGATE_SECRET PREFIXGATE_INTERNAL_TOKEN REDIS_PASSWORD POSTGRES_PASSWORD \
    GRAFANA_PASSWORD PREFIXGATE_API_KEY; do
    grep -q "^$name=" .env || echo "$name=$(random)" >> .env
done

if [ ! -e tenants/tenants.yaml ]; then
    key=$(sed -n 's/^PREFIXGATE_API_KEY=//p' .env)
    digest=$(printf %s "$key" | { sha256sum 2> /dev/null || shasum -a 256; } | cut -c1-64)
    umask 022  # The containers read it as another user. It holds digests, and no key.
    mkdir -p tenants
    printf 'tenants:\n  starter:\n    keys: [{id: k1, sha256: "%s"}]\n' "$digest" > tenants/tenants.yaml
fi
echo "The API key of the tenant starter, and Grafana's password, are in $PWD/.env"
