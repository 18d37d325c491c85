// What the model is sent.

import { shownOf } from "./chats.js";

/** Unanswered turns stay out, or one refused message would get every later one refused. */
export function messagesFor(turns, message) {
  const earlier = turns.map(shownOf).filter(({ reply }) => reply.text);
  const said = earlier.flatMap(({ message, reply }) => [
    userMessage(message),
    { role: "assistant", content: reply.text },
  ]);
  return [...said, userMessage(message)];
}

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url, detail: "auto" } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
