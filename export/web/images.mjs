// From what a page holds to upright RGBA pixels, as `yolotiny predict` reads a file: with no colour profile, and with
// the colours under any transparency as they are stored.
export const AS_STORED = { colorSpaceConversion: "none", premultiplyAlpha: "none" };
const EXIF_ORIENTATION = 0x0112;

const textAt = (bytes, at, length = 4) => String.fromCharCode(...bytes.subarray(at, at + length));

/** Returns the pixels of an image, video or canvas element, or of a bitmap, at their own size. */
export function pixelsOf(source) {
  const width = source.naturalWidth ?? source.videoWidth ?? source.width;
  const height = source.naturalHeight ?? source.videoHeight ?? source.height;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(source, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}

function isOpaque({ data }) {
  for (let place = 3; place < data.length; place += 4) if (data[place] < 255) return false;
  return true;
}

/** Returns a bitmap's pixels, and closes it. A canvas multiplies colours by their alpha, and a video frame does not. */
export async function storedPixels(bitmap) {
  let frame;
  try {
    const image = pixelsOf(bitmap);
    if (isOpaque(image) || !globalThis.VideoFrame) return image;
    frame = new VideoFrame(bitmap, { timestamp: 0 });
    if (!["RGBA", "BGRA"].includes(frame.format)) return image;
    const { data } = image;
    await frame.copyTo(data);
    for (let place = 0; frame.format === "BGRA" && place < data.length; place += 4) {
      [data[place], data[place + 2]] = [data[place + 2], data[place]];
    }
    // Such a frame keeps the EXIF orientation as a note, and its pixels as they are stored.
    const mirrored = frame.flip ? [2, 5, 4, 7] : [1, 6, 3, 8];
    return upright(new ImageData(data, frame.visibleRect.width), mirrored[(frame.rotation ?? 0) / 90]);
  } finally {
    frame?.close();
    bitmap.close();
  }
}

/** Turns and mirrors pixels as an EXIF orientation, from 1 to 8, asks. */
function upright(image, orientation) {
  if (!(orientation >= 2 && orientation <= 8)) return image;
  const { width, height } = image;
  const isTurned = orientation > 4;
  const turned = isTurned ? new ImageData(height, width) : new ImageData(width, height);
  const [from, to] = [image, turned].map(({ data }) => new Uint32Array(data.buffer));
  const mirrorsAcross = [2, 3, 7, 8].includes(orientation);
  const mirrorsDown = [3, 4, 6, 7].includes(orientation);
  for (let y = 0; y < height; y++) {
    const line = mirrorsDown ? height - 1 - y : y;
    for (let x = 0; x < width; x++) {
      const column = mirrorsAcross ? width - 1 - x : x;
      to[isTurned ? column * height + line : line * width + column] = from[y * width + x];
    }
  }
  return turned;
}

/** Returns a WebP's EXIF orientation, and hides it in the bytes, since only some browsers apply it. */
function takeWebpOrientation(bytes) {
  const view = new DataView(bytes.buffer);
  let at = 12;
  while (at + 8 < bytes.length && textAt(bytes, at) !== "EXIF") {
    at += 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2);
  }
  if (at + 22 > bytes.length) return 1;
  bytes[at] = "e".charCodeAt(0);
  const tiff = at + (textAt(bytes, at + 8) === "Exif" ? 14 : 8);
  const isLowFirst = textAt(bytes, tiff, 2) === "II";
  const short = (place) => (place + 2 <= bytes.length ? view.getUint16(place, isLowFirst) : 0);
  const first = tiff + view.getUint32(tiff + 4, isLowFirst) + 2;
  for (let entry = first; entry < first + 12 * short(first - 2); entry += 12) {
    if (short(entry) === EXIF_ORIENTATION) return short(entry + 8);
  }
  return 1;
}

/** Returns the image, or refuses a camera's 10, 12 or 14 bits in a 16-bit PNG. Only their top few are decoded here. */
export function requireFullDepth(image, bytes, name) {
  if (textAt(bytes, 1, 3) !== "PNG" || bytes[24] !== 16) return image;
  const bright = image.data.reduce((count, value, place) => count + (place % 4 < 3 && value >= 64), 0);
  // Hot pixels are bright at any depth.
  if (bright > image.data.length / 1000) return image;
  throw new Error(`${name} is a 16-bit image of 14 bits or fewer, and would be nearly black. Save it in 8 bits.`);
}

/** Returns the pixels of an image file: a Blob, or its bytes. */
export async function decodeImage(file) {
  const name = file.name ?? "The file";
  const bytes = new Uint8Array(await new Blob([file]).arrayBuffer());
  const orientation = textAt(bytes, 8) === "WEBP" ? takeWebpOrientation(bytes) : 1;
  const bitmap = await createImageBitmap(new Blob([bytes]), AS_STORED).catch(() => {
    throw new Error(`${name} is not an image that this browser can read.`);
  });
  return requireFullDepth(upright(await storedPixels(bitmap), orientation), bytes, name);
}
