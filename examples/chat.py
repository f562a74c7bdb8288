"""Streams a reply from `gesso serve` through OpenAI's own client.

Usage: chat.py [http://127.0.0.1:8080]
"""

import os
import sys

from openai import OpenAI

address = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
client = OpenAI(base_url=f"{address}/v1", api_key=os.environ.get("GESSO_API_KEY", "none"))
stream = client.chat.completions.create(
    model="gesso", messages=[{"role": "user", "content": "List the planets."}], stream=True
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
