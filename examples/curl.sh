#!/bin/sh
# Two questions behind one system prompt, over HTTP. See cached_tokens in the second answer.
#
#     PREFIXGATE_API_KEY=... examples/curl.sh
set -eu
: "${PREFIXGATE_API_KEY:?set it to the key that prefixgate up or tenant add printed}"

for question in "What is a comet made of?" "Which planet is the largest?"; do
    curl --silent --show-error --fail-with-body \
        "${PREFIXGATE_BASE_URL:-http://127.0.0.1:8000/v1}/chat/completions" \
        --header "Authorization: Bearer $PREFIXGATE_API_KEY" \
        --header "Content-Type: application/json" \
        --data @- <<JSON
{
  "messages": [
    {"role": "system", "content": "You guide children around a planetarium. Reply in one short sentence, in plain words, and compare sizes to things that they know."},
    {"role": "user", "content": "$question"}
  ],
  "max_tokens": 24,
  "temperature": 0
}
JSON
    echo
done
