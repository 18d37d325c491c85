import json
from typing import Literal

import pydantic
from agents import Agent, ModelSettings, Runner, function_tool

asked = []


class Place(pydantic.BaseModel):
    harbour: Literal["Brest", "Dover"]


@function_tool
def high_tide(harbour: Literal["Brest", "Dover"]) -> str:
    """The time of high tide today."""
    asked.append(harbour)
    return f"High tide in {harbour} is at 16:20."


forced = ModelSettings(tool_choice="high_tide")
pilot = Agent("Pilot", model="chat", tools=[high_tide], model_settings=forced)
answer = Runner.run_sync(pilot, "When is high tide in Brest today?").final_output
place = Runner.run_sync(
    Agent("Pilot", model="chat", output_type=Place), "Which harbour is in France: Brest or Dover?"
).final_output
print(json.dumps({"called": asked, "answer": answer, "object": place.model_dump()}))
