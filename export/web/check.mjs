// Runs the browser's module under Node.
//
//   node check.mjs                       tests it against the reference's answers in ../check, and exits with 0 or 1
//   node check.mjs [--score X] IMAGE...  prints a line of JSON for each image
import { readFile } from "node:fs/promises";
import { parseArgs } from "node:util";

import { env } from "onnxruntime-web";
import sharp from "sharp";

import { Engine } from "./engine.mjs";
import { requireFullDepth } from "./images.mjs";

// A page has one thread too, unless its server isolates it.
env.wasm.numThreads = 1;

const read = (name) => readFile(new URL(`../${name}`, import.meta.url));
const rounded = (value, digits) => Number(value.toFixed(digits));

async function decode(bytes) {
  const pixels = sharp(bytes, { ignoreIcc: true }).autoOrient().toColourspace("srgb").ensureAlpha().raw();
  const { data, info } = await pixels.toBuffer({ resolveWithObject: true });
  return { data, width: info.width, height: info.height };
}

async function readImage(source) {
  const bytes = await readFile(source).catch(() => null);
  const image = await decode(bytes).catch(() => null);
  if (!image) throw new Error(`${source} is missing, or is not an image.`);
  return requireFullDepth(image, bytes, source);
}

async function resultLine(engine, source, threshold) {
  const image = await readImage(source).catch((error) => error);
  if (image instanceof Error) return { source, width: null, height: null, detections: [], error: image.message };
  const detections = (await engine.detect(image, threshold)).map((one) => ({
    ...one,
    score: rounded(one.score, 5),
    box: one.box.map((side) => rounded(side, 2)),
  }));
  return { source, width: image.width, height: image.height, detections };
}

async function main() {
  const options = { check: { type: "boolean" }, score: { type: "string" } };
  const { values, positionals: images } = parseArgs({ options, allowPositionals: true });
  const engine = new Engine(read, decode);
  if (!images.length) {
    const { passed, lines } = await engine.selfTest();
    console.log(lines.join("\n"));
    return passed ? 0 : 1;
  }
  if (values.check) throw new Error("Give either images or --check.");
  const threshold = values.score === undefined ? undefined : Number(values.score);
  if (threshold !== undefined && !(threshold >= 0 && threshold <= 1)) throw new Error("--score must be from 0 to 1.");
  await engine.load();
  let status = 0;
  for (const source of images) {
    const line = await resultLine(engine, source, threshold);
    console.log(JSON.stringify(line));
    if (line.error) status = 2;
  }
  return status;
}

process.exitCode = await main().catch((error) => {
  console.error(`error: ${error.message ?? error}`);
  return 2;
});
