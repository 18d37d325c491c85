import json
import os
import sys
from functools import partial
from typing import Literal

import litellm
import pydantic


class Place(pydantic.BaseModel):
    harbour: Literal["Brest", "Dover"]


model, url = sys.argv[1], os.environ["ANTHROPIC_BASE_URL"]
ask = partial(litellm.completion, model, api_base=f"{url}/v1" if "openai" in model else url)
function = {
    "name": "high_tide",
    "description": "The time of high tide today.",
    "parameters": Place.model_json_schema(),
}
tools = [{"type": "function", "function": function}]
messages = [{"role": "user", "content": "When is high tide in Brest today?"}]
forced = {"type": "function", "function": {"name": "high_tide"}}
turn = ask(messages, tools=tools, tool_choice=forced).choices[0].message
[call] = turn.tool_calls
harbour = json.loads(call.function.arguments)["harbour"]
result = {
    "role": "tool",
    "tool_call_id": call.id,
    "content": f"High tide in {harbour} is at 16:20.",
}
chunks = ask([*messages, turn, result], tools=tools, stream=True)
answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
place = ask(messages, response_format=Place).choices[0].message.content
print(json.dumps({"called": [harbour], "answer": answer, "object": json.loads(place)}))
