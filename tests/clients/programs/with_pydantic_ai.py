import json
import sys
from typing import Literal

import pydantic
from pydantic_ai import Agent

model, asked = sys.argv[1], []


class Place(pydantic.BaseModel):
    harbour: Literal["Brest", "Dover"]


def high_tide(harbour: Literal["Brest", "Dover"]) -> str:
    """The time of high tide today."""
    asked.append(harbour)
    return f"High tide in {harbour} is at 16:20."


def forced_once(context):
    return {"tool_choice": "none" if asked else ["high_tide"]}


answer = (
    Agent(model, tools=[high_tide], model_settings=forced_once)
    .run_sync("When is high tide in Brest today?")
    .output
)
place = (
    Agent(model, output_type=Place).run_sync("Which harbour is in France: Brest or Dover?").output
)
print(json.dumps({"called": asked, "answer": answer, "object": place.model_dump()}))
