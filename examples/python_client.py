"""Two questions behind one system prompt, with prefixgate's own client. The second one hits.

    PREFIXGATE_API_KEY=... python examples/python_client.py

The client reads that variable, and PREFIXGATE_ADDRESS (by default 127.0.0.1:50051).
"""

import prefixgate

INSTRUCTIONS = (
    "You answer questions about geography for a travel magazine. Reply in one short sentence, "
    "use metric units, and say so when you are not sure."
)

with prefixgate.Client() as client:
    for question in ("Which river runs through Vienna?", "What is the capital of Peru?"):
        messages = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": question},
        ]
        for chunk in client.stream(messages=messages, max_tokens=24, temperature=0):
            print(chunk.text, end="", flush=True)
            if usage := chunk.usage:  # the last chunk
                print(f"\n  cached_tokens: {usage.cached_tokens} of {usage.prompt_tokens}")
