#!/bin/sh
# Two questions behind one system prompt, over gRPC. See the usage in the last message.
# The gateway has reflection, so grpcurl needs no .proto file.
#
#     PREFIXGATE_API_KEY=... examples/grpcurl.sh
set -eu
: "${PREFIXGATE_API_KEY:?set it to the key that prefixgate up or tenant add printed}"

for question in "When do I plant tulips?" "How often do I water basil?"; do
    # grpcurl fills in the key itself, which keeps it out of the process list.
    grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${PREFIXGATE_API_KEY}' -d @ \
        "${PREFIXGATE_ADDRESS:-127.0.0.1:50051}" prefixgate.v1.GatewayService/Generate <<JSON
{
  "messages": [
    {"role": "system", "content": "You advise people who have a small garden or a balcony. Reply in one short sentence, and assume a mild climate unless told otherwise."},
    {"role": "user", "content": "$question"}
  ],
  "max_tokens": 8,
  "temperature": 0
}
JSON
done
