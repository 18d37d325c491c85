// A file as a data URL that is small enough to keep for a reload and to send with every turn.
// A message's `images` are its PDFs too.

import { el } from "./dom.js";

const SENT_AS_IS = ["image/png", "image/jpeg", "image/webp"];
const MAX_BYTES = 400_000;
const LONGEST_SIDE = 1536;
const PDF = "application/pdf";
// In base64, it still fits the server's default limit on a body.
const MAX_PDF_MEGABYTES = 20;

export const isPdf = ({ url }) => url.startsWith(`data:${PDF};`);

export function previewOf(attachment) {
  const { name, url } = attachment;
  return isPdf(attachment) ? el("span", { class: "pdf", title: name }, name) : el("img", { src: url, alt: name });
}

/** Rejects with a message for the user if the file cannot be sent. */
export const readAttachment = (file) => (file.type === PDF ? readPdf(file) : readImage(file));

async function readPdf(file) {
  if (file.size > MAX_PDF_MEGABYTES * 1e6) throw new Error(`${file.name} is over ${MAX_PDF_MEGABYTES} MB.`);
  return { name: file.name, url: await dataUrl(file) };
}

async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read, nor a PDF.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const small = scale === 1 && file.size <= MAX_BYTES && SENT_AS_IS.includes(file.type);
  const url = small ? await dataUrl(file) : asJpeg(bitmap, scale);
  bitmap.close();
  return { name: file.name, url };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function asJpeg(bitmap, scale) {
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  // JPEG has no alpha, and would show clear pixels as black.
  context.fillStyle = "#fff";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.88);
}
