// A command agent: it reads its task from standard input, and prints its reward last.
import { json } from "node:stream/consumers";
import OpenAI from "openai";

const INSTRUCTIONS = "Solve the word problem with the calculator. End your answer with the number.";
const MAX_TURNS = 4;
const OPERATIONS = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "/": (a, b) => a / b,
};

function calculator({ expression }) {
  const text = typeof expression === "string" ? expression : "";
  const [, a, sign, b] = text.match(/^ *(-?[\d.]+) *([-+*/]) *(-?[\d.]+) *$/) ?? [];
  const value = OPERATIONS[sign]?.(Number(a), Number(b));
  return Number.isFinite(value) ? String(value) : "Error: give two numbers and one of + - * /";
}

// Only the last number counts, so a list of guesses earns nothing.
function score(reply, task) {
  const last = reply?.replaceAll(",", "").match(/-?\d+(\.\d+)?/g)?.at(-1);
  return Math.abs(last - task.answer) < 1e-4 ? 1 : 0;
}

const task = await json(process.stdin);
const client = new OpenAI(); // reads OPENAI_BASE_URL and OPENAI_API_KEY
const run = client.chat.completions.runTools(
  {
    model: process.env.OPENAI_MODEL,
    messages: [
      { role: "system", content: INSTRUCTIONS },
      { role: "user", content: task.question },
    ],
    tools: [
      {
        type: "function",
        function: {
          function: calculator,
          parse: JSON.parse,
          description: "Evaluate arithmetic, such as 16 * 230.",
          parameters: {
            type: "object",
            properties: { expression: { type: "string" } },
            required: ["expression"],
          },
        },
      },
    ],
  },
  { maxChatCompletions: MAX_TURNS },
);
const reply = await run.finalMessage();
// A reply that still calls a tool has run out of turns.
console.log(reply.tool_calls?.length ? 0 : score(reply.content, task));
