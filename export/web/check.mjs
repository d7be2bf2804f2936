// Runs the browser's module under Node.
//
//   node check.mjs                       tests it against the reference's answers in ../check, and exits with 0 or 1
//   node check.mjs [--score X] IMAGE...  prints a line of JSON for each image
import { readFile } from "node:fs/promises";
import { parseArgs } from "node:util";

import { env } from "onnxruntime-web";
import sharp from "sharp";

import { Detector, selfTest } from "./yolotiny.mjs";

// A page has one thread too, unless its server isolates it.
env.wasm.numThreads = 1;

const read = (name) => readFile(new URL(`../${name}`, import.meta.url));
const rounded = (value, digits) => Number(value.toFixed(digits));

async function decode(bytes) {
  const pixels = sharp(bytes, { ignoreIcc: true }).autoOrient().toColourspace("srgb").ensureAlpha().raw();
  const { data, info } = await pixels.toBuffer({ resolveWithObject: true });
  return { data, width: info.width, height: info.height };
}

async function resultLine(detector, source, threshold) {
  const image = await readFile(source).then(decode).catch(() => null);
  if (!image) {
    return { source, width: null, height: null, detections: [], error: `${source} is missing, or is not an image.` };
  }
  const detections = (await detector.detect(image, threshold)).map((one) => ({
    ...one,
    score: rounded(one.score, 5),
    box: one.box.map((side) => rounded(side, 2)),
  }));
  return { source, width: image.width, height: image.height, detections };
}

async function main() {
  const options = { check: { type: "boolean" }, score: { type: "string" } };
  const { values, positionals: images } = parseArgs({ options, allowPositionals: true });
  if (!images.length) {
    const { passed, lines } = await selfTest(read, decode);
    console.log(lines.join("\n"));
    return passed ? 0 : 1;
  }
  if (values.check) throw new Error("Give either images or --check.");
  const threshold = values.score === undefined ? undefined : Number(values.score);
  if (threshold !== undefined && !(threshold >= 0 && threshold <= 1)) throw new Error("--score must be from 0 to 1.");
  const detector = await Detector.load(read);
  let status = 0;
  for (const source of images) {
    const line = await resultLine(detector, source, threshold);
    console.log(JSON.stringify(line));
    if (line.error) status = 2;
  }
  return status;
}

process.exitCode = await main().catch((error) => {
  console.error(`error: ${error.message ?? error}`);
  return 2;
});
