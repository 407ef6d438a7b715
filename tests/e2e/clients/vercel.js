// Streams one response with the Vercel AI SDK, and prints its text and its errors as JSON. Usage: vercel.js BASE_URL PROMPT
import { createOpenAI } from "@ai-sdk/openai";
import { streamText } from "ai";

const [baseURL, prompt] = process.argv.slice(2);
const model = createOpenAI({ baseURL, apiKey: "unused" }).responses("smol");
const result = streamText({ model, prompt, maxRetries: 0, onError() {} });
const seen = { text: "", errors: [] };
for await (const part of result.fullStream) {
  if (part.type === "text-delta") seen.text += part.text;
  if (part.type === "error") seen.errors.push({ name: part.error.name, json: JSON.stringify(part.error) });
}
console.log(JSON.stringify(seen));
