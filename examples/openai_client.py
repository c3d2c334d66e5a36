"""Two questions behind one system prompt, with the `openai` package. The second one hits.

    PREFIXGATE_API_KEY=... python examples/openai_client.py

PREFIXGATE_BASE_URL is by default http://127.0.0.1:8000/v1.
"""

import os
import sys

from openai import OpenAI

INSTRUCTIONS = (
    "You help home cooks who have little time. Reply in one short sentence, give weights in "
    "grams, and mention it when a dish usually contains nuts."
)

client = OpenAI(
    base_url=os.environ.get("PREFIXGATE_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("PREFIXGATE_API_KEY") or sys.exit("set PREFIXGATE_API_KEY"),
)
model = client.models.list().data[0].id

for question in ("How long do I boil an egg?", "What goes into pesto?"):
    stream = client.chat.completions.create(
        model=model,
        messages=[
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": question},
        ],
        max_completion_tokens=24,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in stream:
        if chunk.choices:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        if (usage := chunk.usage) and (details := usage.prompt_tokens_details):
            print(f"\n  cached_tokens: {details.cached_tokens} of {usage.prompt_tokens}")
