// What the model is sent.

import { isPdf } from "./images.js";

/** Unanswered turns stay out, or one refused message would get every later one refused. */
const answered = (versions) => versions.filter(({ reply }) => reply.text);

export const hasPictures = (earlier) => answered(earlier).some(({ message }) => !message.images.every(isPdf));

export function messagesFor(earlier, message, leavesPicturesOut) {
  const said = answered(earlier).flatMap(({ message, reply }) => [
    userMessage(leavesPicturesOut ? withoutPictures(message) : message),
    { role: "assistant", content: reply.text },
  ]);
  return [...said, userMessage(message)];
}

function withoutPictures({ text, images }) {
  const pdfs = images.filter(isPdf);
  return { text: text || (pdfs.length ? "" : "(a picture)"), images: pdfs };
}

function partOf({ name, url }) {
  if (isPdf({ url })) return { type: "file", file: { filename: name, file_data: url } };
  return { type: "image_url", image_url: { url, detail: "auto" } };
}

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(partOf);
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
