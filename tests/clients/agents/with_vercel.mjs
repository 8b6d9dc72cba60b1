import { json } from "node:stream/consumers";

import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { text, stream } = await json(process.stdin);
const request = { model: openai("gpt-4o-mini"), prompt: text, temperature: 0 };
const generate = stream ? streamText : generateText;

const multiply = tool({
  description: "Multiply two numbers.",
  inputSchema: z.object({ a: z.number(), b: z.number() }),
  execute: async ({ a, b }) => a * b,
});
const Route = z.object({ intent: z.enum(["card", "refund"]), urgent: z.boolean() });

const options = {
  use_tool: { tools: { multiply }, stopWhen: stepCountIs(5) },
  route: { output: Output.object({ schema: Route }) },
};
const result = await generate({ ...request, ...options[process.argv[2]] });
console.log(JSON.stringify({ response: await result.output }));
