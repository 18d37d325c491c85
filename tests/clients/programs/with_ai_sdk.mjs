import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = { openai, anthropic }[process.argv[2]]("chat");
const schema = z.object({ harbour: z.enum(["Brest", "Dover"]) });
const called = [];
const execute = async ({ harbour }) => {
  called.push(harbour);
  return `High tide in ${harbour} is at 16:20.`;
};

const loop = streamText({
  model,
  prompt: "When is high tide in Brest today?",
  tools: { high_tide: tool({ description: "The time of high tide today.", inputSchema: schema, execute }) },
  prepareStep: ({ stepNumber }) =>
    stepNumber ? {} : { toolChoice: { type: "tool", toolName: "high_tide" } },
  stopWhen: stepCountIs(3),
  onError: ({ error }) => {
    throw error;
  },
});
const answer = await loop.text;
const { output } = await generateText({
  model,
  prompt: "Which harbour is in France: Brest or Dover?",
  output: Output.object({ schema }),
});
console.log(JSON.stringify({ called, answer, object: output }));
