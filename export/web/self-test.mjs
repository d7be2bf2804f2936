// The self-test. Each stage is tested alone, so that a failure names the one at fault.
import { sum } from "./numbers.mjs";
import { readJson } from "./pipeline.mjs";

const product = (sides) => sides.reduce((total, side) => total * side, 1);

/** Compares every `step`th value of a tensor with the reference's, by their root mean square difference. */
function requireClose({ data, dims }, expected, subject, advice) {
  if (String(dims) !== String(expected.shape)) {
    throw new Error(`${subject} has shape [${dims}], not [${expected.shape}]. ${advice}`);
  }
  const squares = expected.values.map((value, place) => (data[place * expected.step] - value) ** 2);
  const error = Math.sqrt(sum(squares) / squares.length);
  if (!(error <= expected.tolerance)) {
    const [found, allowed] = [error, expected.tolerance].map((value) => value.toPrecision(3));
    throw new Error(`${subject} is off by ${found}, where ${allowed} is allowed. ${advice}`);
  }
}

/** Counts the wanted detections that have no like one among those found. */
function countMissing(wanted, found, tolerance) {
  return wanted.filter(({ class_id, score, box }) => {
    const reach = tolerance.pixels + tolerance.share_of_size * Math.max(box[2] - box[0], box[3] - box[1]);
    const isLike = (other) =>
      other.class_id === class_id &&
      Math.abs(other.score - score) <= tolerance.share_of_score * score &&
      box.every((side, place) => Math.abs(other.box[place] - side) <= reach);
    return !found.some(isLike);
  }).length;
}

function crc32(bytes) {
  let checksum = -1;
  for (let place = 0; place < bytes.length; place++) {
    checksum ^= bytes[place];
    for (let bit = 0; bit < 8; bit++) checksum = (checksum >>> 1) ^ (-(checksum & 1) & 0xedb88320);
  }
  return ~checksum >>> 0;
}

async function checkDecoding({ expected, readImage }) {
  for (const { file, pixels } of expected.images) {
    const { data, width, height } = await readImage(file);
    const rgb = { data: data.filter((_, place) => place % 4 < 3), dims: [height, width, 3] };
    requireClose(rgb, pixels, file, "Look at the file, the colour order and the EXIF orientation.");
  }
}

async function checkPreprocessing({ expected, readImage, pipeline }) {
  const advice = "Look at the channel order, the resize, the padding, the mean and the scale.";
  for (const { file, input } of expected.images) {
    requireClose(pipeline.prepare(await readImage(file)), input, `the input for ${file}`, advice);
  }
}

function checkPostprocessing({ expected, pipeline }) {
  if (JSON.stringify(pipeline.record.labels) !== JSON.stringify(expected.labels)) {
    throw new Error("export.json has other labels than the export had, or another order. Copy it again.");
  }
  const test = expected.postprocessing;
  const outputs = {};
  for (const [name, { shape, fill, places, values }] of Object.entries(test.outputs)) {
    outputs[name] = { data: new Float32Array(product(shape)).fill(fill), dims: shape };
    places.forEach((place, entry) => (outputs[name].data[place] = values[entry]));
  }
  const found = pipeline.postprocess(outputs, test);
  const missing = countMissing(test.detections, found, test.tolerance);
  if (missing || found.length !== test.detections.length) {
    throw new Error(
      `given outputs that hold ${test.detections.length} boxes, it finds ${found.length} and misses ${missing}. ` +
        "Look at the anchors, the thresholds, NMS, and the way back to the image's pixels.",
    );
  }
}

/** Returns the verdict's words. */
async function checkNetwork({ expected, read, readImage, pipeline }) {
  const advice = "The weights are damaged, or the runtime uses another number format.";
  // A .npy file ends in its values.
  const dims = expected.images[0].input.shape;
  const data = new Float32Array(new Uint8Array((await read("sample.npy")).subarray(-4 * product(dims))).buffer);
  const outputs = await pipeline.run({ data, dims });
  for (const [name, values] of Object.entries(expected.outputs)) {
    requireClose(outputs[name], values, `${name} for sample.npy`, advice);
  }
  for (const [name, checksum] of Object.entries(expected.crc32)) {
    if (crc32(await read(name)) !== checksum) {
      throw new Error(`${name} has changed since the export. Copy it again, or take it out of \`crc32\`.`);
    }
  }
  let wanted = 0;
  let missing = 0;
  for (const { file, score, detections } of expected.images) {
    wanted += detections.length;
    missing += countMissing(detections, await pipeline.detect(await readImage(file), score), expected.tolerance);
  }
  if (missing > expected.share_missing * wanted) {
    throw new Error(`${missing} of the ${wanted} boxes in the images are not found. ${advice}`);
  }
  if (!wanted) return "every stage is right, but boxes from images were skipped: the model finds none in these";
  return `every stage is right, and ${wanted - missing} of the reference's ${wanted} boxes are found`;
}

export async function timePerImage({ expected, readImage, pipeline }) {
  const start = performance.now();
  for (const { file } of expected.images) await pipeline.detect(await readImage(file));
  return `${((performance.now() - start) / expected.images.length).toFixed(1)} ms per image, from file to boxes`;
}

/** Tests the pipeline that `open` gives against the folder's check/. `decode` turns a file's bytes into an image. */
export async function testStages(read, decode, open) {
  const test = { read, readImage: async (file) => decode(await read(file)) };
  let stage = "reading check/expected.json";
  try {
    test.expected = await readJson(read, "check/expected.json");
    stage = "the network";
    test.pipeline = await open();
    stage = "decoding the image";
    await checkDecoding(test);
    stage = "preprocessing";
    await checkPreprocessing(test);
    stage = "post-processing";
    checkPostprocessing(test);
    stage = "the network";
    return { ...test, passed: true, verdict: `pass: ${await checkNetwork(test)}` };
  } catch (error) {
    return { ...test, passed: false, verdict: `fail in ${stage}: ${error.message ?? error}` };
  }
}
