// Runs a folder that `yolotiny export` wrote, from pixels to boxes, in a browser or in Node.
//
//   const detector = await Detector.load(readerAt("model-folder/"));
//   const detections = await detector.detect(imageData);
//
// Every number comes from the folder's export.json. An image is { data, width, height }, with RGBA bytes.
import * as ort from "onnxruntime-web";

// ---- Files

/** Returns a function from the name of a file in the folder at `url` to its bytes. */
export function readerAt(url) {
  return async (name) => {
    const response = await fetch(new URL(name, new URL(url, location.href)));
    if (!response.ok) throw new Error(`${name} cannot be fetched (${response.status}).`);
    return new Uint8Array(await response.arrayBuffer());
  };
}

async function readJson(read, name) {
  return JSON.parse(new TextDecoder().decode(await read(name)));
}

/** Returns the pixels of a bitmap or of a video's frame, at their own size. For browsers. */
export function pixelsOf(source, width = source.width, height = source.height) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(source, 0, 0);
  return context.getImageData(0, 0, width, height);
}

/** Returns the upright pixels of an image file's bytes, without any colour profile applied. For browsers. */
export async function decodeImage(bytes) {
  const bitmap = await createImageBitmap(new Blob([bytes]), { colorSpaceConversion: "none" });
  const pixels = pixelsOf(bitmap);
  bitmap.close();
  return pixels;
}

// ---- Resizing. A canvas resizes in its own way, which changes boxes, so this follows OpenCV.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const range = (first, count) => Array.from({ length: count }, (_, step) => first + step);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const sinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

// For each method, how many pixels it reads on either side, and the weight of one at a distance.
const KERNELS = {
  linear: [1, (x) => 1 - x],
  cubic: [2, (x) => (x <= 1 ? (1.25 * x - 2.25) * x * x + 1 : -0.75 * (x - 1) * (x - 2) ** 2)],
  lanczos: [4, (x) => sinc(x) * sinc(x / 4)],
};

/** Returns the source pixels that make pixel `place` of a resized side, and their weights. */
function tapsAt(place, scale, method, shrinks) {
  const start = place * scale;
  if (method === "nearest") return [[Math.floor(start)], [1]];
  if (method === "area" && shrinks) {
    const sources = range(Math.floor(start), Math.ceil(scale) + 1);
    return [sources, sources.map((one) => Math.max(Math.min(one + 1, start + scale) - Math.max(one, start), 0))];
  }
  if (method === "area") {
    const second = Math.max(place + 1 - (Math.floor(start) + 1) / scale, 0) % 1;
    return [range(Math.floor(start), 2), [1 - second, second]];
  }
  const [reach, weightAt] = KERNELS[method];
  const centre = (place + 0.5) * scale - 0.5;
  const sources = range(Math.floor(centre) - reach + 1, 2 * reach);
  return [sources, sources.map((one) => weightAt(Math.abs(one - centre)))];
}

function taps(from, to, method, shrinks) {
  return range(0, to).map((place) => {
    // OpenCV takes the inverse of to / from, whose last bit decides some nearest pixels.
    const [sources, weights] = tapsAt(place, 1 / (to / from), method, shrinks);
    const total = sum(weights);
    return { sources: sources.map((one) => clamp(one, 0, from - 1)), weights: weights.map((one) => one / total) };
  });
}

/** Returns an image's RGB bytes at another size, within one level of OpenCV's. */
export function resize(image, width, height, method) {
  const shrinks = width <= image.width && height <= image.height;
  const across = taps(image.width, width, method, shrinks);
  const down = taps(image.height, height, method, shrinks);
  const resized = new Uint8ClampedArray(width * height * 3);
  const line = new Float32Array(image.width * 4);
  let target = 0;
  for (const lines of down) {
    line.fill(0);
    lines.sources.forEach((source, tap) => {
      const first = source * line.length;
      const weight = lines.weights[tap];
      for (let place = 0; place < line.length; place++) line[place] += weight * image.data[first + place];
    });
    for (const { sources, weights } of across) {
      for (let colour = 0; colour < 3; colour++) {
        let value = 0;
        for (let tap = 0; tap < sources.length; tap++) value += weights[tap] * line[4 * sources[tap] + colour];
        resized[target++] = Math.round(value);
      }
    }
  }
  return resized;
}

// ---- Heads. A row is the values that make one box: `row(part, place)` reads one of them.

const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const limitedExp = (x) => Math.exp(Math.min(x, 30));

/** One bin is the distance itself. Over several, it is the expectation under their softmax. */
function distance(head, row, side) {
  const logits = range(side * head.bins, head.bins).map((place) => row("distances", place));
  if (head.bins === 1) return logits[0];
  const largest = Math.max(...logits);
  const weights = logits.map((logit) => Math.exp(logit - largest));
  return sum(weights.map((weight, bin) => weight * (head.first_bin + bin))) / sum(weights);
}

// For each kind of head: a class's score from its chance, and a box's two edges along an axis, in cells from its own.
const HEADS = {
  anchor_head: {
    score(head, row, chance) {
      const objectness = sigmoid(row("objectness"));
      return head.objectness_only && head.classes === 1 ? objectness : chance * objectness;
    },
    edges(head, row, axis, anchor) {
      const centre = (sigmoid(row("centre", axis)) - 0.5) * head.scale_x_y + 0.5;
      const growth = head.squared_sizes ? (2 * sigmoid(row("size", axis))) ** 2 : limitedExp(row("size", axis));
      const half = (growth * anchor[axis]) / head.stride / 2;
      return [centre - half, centre + half];
    },
  },
  centre_size_head: {
    score(head, row, chance) {
      const product = chance * sigmoid(row("objectness"));
      return head.root_score ? Math.sqrt(product) : product;
    },
    edges(head, row, axis) {
      const centre = row("centre", axis) + head.offset;
      const half = limitedExp(row("size", axis)) / 2;
      return [centre - half, centre + half];
    },
  },
  distance_head: {
    score: (head, row, chance) => (head.aligned ? Math.sqrt(chance * sigmoid(row("alignment")) + 1e-9) : chance),
    edges: (head, row, axis) => [head.offset - distance(head, row, axis), head.offset + distance(head, row, axis + 2)],
  },
};

function placeOfLargest(data, first, step, count) {
  let best = 0;
  for (let place = 1; place < count; place++) {
    if (data[first + place * step] > data[first + best * step]) best = place;
  }
  return best;
}

/** Yields each row of a raw head as its best class, and functions for a class's score and for its box. */
function* rowsOfHead(head, { data, dims }) {
  const kind = HEADS[head.kind];
  const anchors = head.anchors ?? [null];
  const [, channels, lines, columns] = dims;
  const cells = lines * columns;
  for (const [slot, anchor] of anchors.entries()) {
    for (let cell = 0; cell < cells; cell++) {
      const start = (part) => ((slot * channels) / anchors.length + head.channels[part][0]) * cells + cell;
      const row = (part, place = 0) => data[start(part) + place * cells];
      yield {
        best: placeOfLargest(data, start("classes"), cells, head.classes),
        score: (classId) => kind.score(head, row, sigmoid(row("classes", classId))),
        box() {
          const [x1, x2] = kind.edges(head, row, 0, anchor).map((edge) => edge + (cell % columns));
          const [y1, y2] = kind.edges(head, row, 1, anchor).map((edge) => edge + Math.floor(cell / columns));
          return [x1, y1, x2, y2].map((edge) => edge * head.stride);
        },
      };
    }
  }
}

const boxAt = (boxes, row) => Array.from(boxes.data.subarray(4 * row, 4 * row + 4));

/** Yields the same for a model that decodes its boxes itself. */
function* decodedRows({ boxes, scores }) {
  const [, rows, classes] = scores.dims;
  for (let row = 0; row < rows; row++) {
    yield {
      best: placeOfLargest(scores.data, row * classes, 1, classes),
      score: (classId) => scores.data[row * classes + classId],
      box: () => boxAt(boxes, row),
    };
  }
}

// ---- From pixels to boxes

const area = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);

/** Returns the IoU of two detections. It is 0 where their classes keep them apart. */
function overlap(one, other, agnostic) {
  if (!agnostic && one.class_id !== other.class_id) return 0;
  const shared = area(one.box.map((side, place) => (place < 2 ? Math.max : Math.min)(side, other.box[place])));
  return shared / Math.max(area(one.box) + area(other.box) - shared, 1e-9);
}

const bestFirst = (found) => found.sort((a, b) => b.score - a.score);

/** Keeps the best boxes, up to `most`, and drops each that overlaps a better one by more than `iou`. */
function suppress(found, iou, agnostic, most) {
  const kept = [];
  for (const one of bestFirst(found)) {
    if (kept.length === most) break;
    if (!kept.some((better) => overlap(one, better, agnostic) > iou)) kept.push(one);
  }
  return kept;
}

const MATRIX_CANDIDATES = 1000;

/** Matrix NMS: lowers the score of each box that overlaps a better one. */
function decay(found, sigma, agnostic) {
  const ranked = bestFirst(found).slice(0, MATRIX_CANDIDATES);
  // A box that is itself covered by a better one counts for less against those below it.
  const covered = [];
  return ranked.map((one, rank) => {
    const ious = ranked.slice(0, rank).map((better) => overlap(one, better, agnostic));
    const factors = ious.map((iou, better) =>
      sigma ? Math.exp((covered[better] ** 2 - iou ** 2) * sigma) : (1 - iou) / Math.max(1 - covered[better], 1e-9),
    );
    covered.push(Math.max(0, ...ious));
    return { ...one, score: one.score * Math.min(1, ...factors) };
  });
}

/** Rounds a half to the even side, as the reference does. */
const roundToEven = (value) => (value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value));

// How much of red, green and blue each plane of the input takes.
const PLANES = {
  rgb: [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
  bgr: [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
  grey: [[0.299, 0.587, 0.114]],
};

/** Await each call before the next. */
export class Detector {
  /** `read` turns the name of a file in the export folder into its bytes. `options` go to ONNX Runtime. */
  static async load(read, options = {}) {
    const record = await readJson(read, "export.json");
    return new Detector(record, await ort.InferenceSession.create(await read(record.model), options));
  }

  constructor(record, session) {
    this.record = record;
    this.session = session;
  }

  /** Returns [{ label, class_id, score, box }], best first. `score` replaces the stored confidence thresholds. */
  async detect(image, score) {
    return this.postprocess(await this.run(this.prepare(image)), image, score);
  }

  // The three stages of `detect`.

  prepare(image) {
    const input = this.record.input;
    const { corner, size } = this.#place(image);
    const rgb = resize(image, ...size, input.interpolation);
    const planes = PLANES[input.channels];
    const cells = input.width * input.height;
    const data = new Float32Array(input.batch * planes.length * cells);
    for (let slot = 0; slot < input.batch * planes.length; slot++) {
      const plane = slot % planes.length;
      const [red, green, blue] = planes[plane];
      const normalised = (pixel) => (pixel - input.mean[plane]) * input.scale[plane];
      data.fill(normalised(input.padding), slot * cells, (slot + 1) * cells);
      for (let y = 0, source = 0; y < size[1]; y++) {
        const first = slot * cells + (corner[1] + y) * input.width + corner[0];
        for (let x = 0; x < size[0]; x++, source += 3) {
          const pixel = red * rgb[source] + green * rgb[source + 1] + blue * rgb[source + 2];
          data[first + x] = normalised(Math.round(pixel));
        }
      }
    }
    return { data, dims: [input.batch, planes.length, input.height, input.width] };
  }

  run({ data, dims }) {
    return this.session.run({ [this.record.input.name]: new ort.Tensor("float32", data, dims) });
  }

  postprocess(outputs, { width, height }, score) {
    const { labels, thresholds: stored, box_rule: rule } = this.record;
    const thresholds = labels.map((_, id) => Math.fround(score ?? stored.class_scores?.[id] ?? stored.score));
    if (rule.background !== null) thresholds[rule.background] = Infinity;
    const { corner, size } = this.#place({ width, height });
    const clip = (box) => box.map((side, place) => clamp(side, corner[place % 2], corner[place % 2] + size[place % 2]));
    const onImage = (side, place) => ((side - corner[place % 2]) * [width, height][place % 2]) / size[place % 2];
    let found = this.#candidates(outputs, thresholds);
    if (this.record.output_kind !== "boxes") {
      if (this.record.clip_before_nms) found = found.map((one) => ({ ...one, box: clip(one.box) }));
      if (rule.matrix_sigma === null) {
        found = suppress(found, stored.nms, rule.agnostic, stored.max_boxes);
      } else {
        const lowered = bestFirst(decay(found, rule.matrix_sigma, rule.agnostic));
        found = lowered.filter((one) => one.score > thresholds[one.class_id]).slice(0, stored.max_boxes);
      }
    }
    found = found.map((one) => ({ label: labels[one.class_id], ...one, box: clip(one.box).map(onImage) }));
    // A box that lies wholly in the padding has nothing left.
    return found.filter((one) => area(one.box) > 0);
  }

  /** Returns where an image lies on the input: its left and top, and its width and height there. */
  #place(image) {
    const { width, height, resize: manner } = this.record.input;
    if (manner === "stretch") return { corner: [0, 0], size: [width, height] };
    const scale = Math.min(width / image.width, height / image.height);
    const size = [image.width, image.height].map((side) => Math.max(1, roundToEven(side * scale)));
    const centred = [width - size[0], height - size[1]].map((spare) => Math.floor(spare / 2));
    return { corner: manner === "top-left" ? [0, 0] : centred, size };
  }

  /** Returns the boxes above their thresholds, in the input's pixels. */
  #candidates(outputs, thresholds) {
    const { output_kind: kind, outputs: heads, multilabel } = this.record;
    const passes = (one) => one.score > thresholds[one.class_id];
    if (kind === "boxes") {
      const { boxes, scores, class_ids: ids } = outputs;
      const entry = (row) => ({ class_id: ids.data[row], score: scores.data[row], box: boxAt(boxes, row) });
      return range(0, scores.dims[1]).map(entry).filter(passes);
    }
    const tables =
      kind === "heads" ? heads.map((head) => rowsOfHead(head, outputs[head.name])) : [decodedRows(outputs)];
    const lowest = Math.min(...thresholds);
    const found = [];
    for (const rows of tables) {
      for (const row of rows) {
        if (!(row.score(row.best) > lowest)) continue;
        const box = row.box();
        const classes = multilabel ? range(0, thresholds.length) : [row.best];
        found.push(...classes.map((id) => ({ class_id: id, score: row.score(id), box })).filter(passes));
      }
    }
    return found;
  }
}

// ---- The self-test. Each stage is tested alone, so that a failure names the one at fault.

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

async function checkPreprocessing({ expected, readImage, detector }) {
  const advice = "Look at the channel order, the resize, the padding, the mean and the scale.";
  for (const { file, input } of expected.images) {
    requireClose(detector.prepare(await readImage(file)), input, `the input for ${file}`, advice);
  }
}

function checkPostprocessing({ expected, detector }) {
  if (JSON.stringify(detector.record.labels) !== JSON.stringify(expected.labels)) {
    throw new Error("export.json has other labels than the export had, or another order. Copy it again.");
  }
  const test = expected.postprocessing;
  const outputs = {};
  for (const [name, { shape, fill, places, values }] of Object.entries(test.outputs)) {
    outputs[name] = { data: new Float32Array(product(shape)).fill(fill), dims: shape };
    places.forEach((place, entry) => (outputs[name].data[place] = values[entry]));
  }
  const found = detector.postprocess(outputs, test);
  const missing = countMissing(test.detections, found, test.tolerance);
  if (missing || found.length !== test.detections.length) {
    throw new Error(
      `given outputs that hold ${test.detections.length} boxes, it finds ${found.length} and misses ${missing}. ` +
        "Look at the anchors, the thresholds, NMS, and the way back to the image's pixels.",
    );
  }
}

/** Returns the verdict's words. */
async function checkNetwork({ expected, read, readImage, detector }) {
  const advice = "The weights are damaged, or the runtime uses another number format.";
  // A .npy file ends in its values.
  const dims = expected.images[0].input.shape;
  const data = new Float32Array(new Uint8Array((await read("sample.npy")).subarray(-4 * product(dims))).buffer);
  const outputs = await detector.run({ data, dims });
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
    missing += countMissing(detections, await detector.detect(await readImage(file), score), expected.tolerance);
  }
  if (missing > expected.share_missing * wanted) {
    throw new Error(`${missing} of the ${wanted} boxes in the images are not found. ${advice}`);
  }
  if (!wanted) return "every stage is right, but boxes from images were skipped: the model finds none in these";
  return `every stage is right, and ${wanted - missing} of the reference's ${wanted} boxes are found`;
}

async function timePerImage({ expected, readImage, detector }) {
  const start = performance.now();
  for (const { file } of expected.images) await detector.detect(await readImage(file));
  return `${((performance.now() - start) / expected.images.length).toFixed(1)} ms per image, from file to boxes`;
}

/** Tests this device against the folder's check/. Returns whether it passed, and the lines to show. */
export async function selfTest(read, decode = decodeImage, options = {}) {
  const test = { read, readImage: async (file) => decode(await read(file)) };
  let stage = "reading check/expected.json";
  let passed = false;
  let verdict;
  try {
    test.expected = await readJson(read, "check/expected.json");
    stage = "the network";
    test.detector = await Detector.load(read, options);
    stage = "decoding the image";
    await checkDecoding(test);
    stage = "preprocessing";
    await checkPreprocessing(test);
    stage = "post-processing";
    checkPostprocessing(test);
    stage = "the network";
    verdict = `pass: ${await checkNetwork(test)}`;
    passed = true;
  } catch (error) {
    verdict = `fail in ${stage}: ${error.message ?? error}`;
  }
  // After some failures there is nothing to time.
  const time = await timePerImage(test).catch(() => null);
  return { passed, lines: time ? [verdict, time] : [verdict] };
}
