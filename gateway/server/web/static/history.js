// What the model is sent.

/** Unanswered turns stay out, or one refused message would get every later one refused. */
const answered = (versions) => versions.filter(({ reply }) => reply.text);

export const hasPictures = (earlier) => answered(earlier).some(({ message }) => message.images.length);

export function messagesFor(earlier, message, leavesPicturesOut) {
  const said = answered(earlier).flatMap(({ message, reply }) => [
    userMessage(leavesPicturesOut ? textOnly(message) : message),
    { role: "assistant", content: reply.text },
  ]);
  return [...said, userMessage(message)];
}

const textOnly = ({ text }) => ({ text: text || "(a picture)", images: [] });

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url, detail: "auto" } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
