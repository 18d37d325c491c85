// A file as a data URL that is small enough to keep for a reload and to send with every turn.

const SENT_AS_IS = ["image/png", "image/jpeg", "image/webp"];
const MAX_BYTES = 400_000;
const LONGEST_SIDE = 1536;

/** Rejects if the browser cannot decode the file. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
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
