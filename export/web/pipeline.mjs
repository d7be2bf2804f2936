// From pixels to boxes. Every number comes from the export's export.json.
import { clamp, range, roundToEven } from "./numbers.mjs";
import { resize } from "./resize.mjs";
import { boxAt, rowsIn } from "./rows.mjs";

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

// How much of red, green and blue each plane of the input takes.
const PLANES = {
  rgb: [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
  bgr: [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
  grey: [[0.299, 0.587, 0.114]],
};

export async function readJson(read, name) {
  const text = new TextDecoder().decode(await read(name));
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${name} is damaged, or the server sent another file in its place. Copy it again.`);
  }
}

/** An image is { data, width, height }, with RGBA bytes. Await each call before the next. */
export class Pipeline {
  /** `read` turns the name of a file in the export folder into its bytes. `ort` is ONNX Runtime. */
  static async load(read, ort, backend) {
    const record = await readJson(read, "export.json");
    const model = await read(record.model);
    const whole = record.files[record.model].bytes;
    if (model.length < whole) {
      throw new Error(`${record.model} is cut short: it has ${model.length} of its ${whole} bytes. Copy it again.`);
    }
    const session = await ort.InferenceSession.create(model, { executionProviders: [backend] }).catch((error) => {
      throw new Error(`${record.model} cannot be loaded (${error.message ?? error}). Copy it again.`);
    });
    return new Pipeline(record, ort, session);
  }

  constructor(record, ort, session) {
    this.record = record;
    this.ort = ort;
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
    return this.session.run({ [this.record.input.name]: new this.ort.Tensor("float32", data, dims) });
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
    const { output_kind: kind, multilabel } = this.record;
    const passes = (one) => one.score > thresholds[one.class_id];
    if (kind === "boxes") {
      const { boxes, scores, class_ids: ids } = outputs;
      const entry = (row) => ({ class_id: ids.data[row], score: scores.data[row], box: boxAt(boxes, row) });
      return range(0, scores.dims[1]).map(entry).filter(passes);
    }
    const lowest = Math.min(...thresholds);
    const found = [];
    for (const rows of rowsIn(outputs, this.record)) {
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
