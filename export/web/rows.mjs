// Reads a model's outputs. A row is the values that make one box: `row(part, place)` reads one of them.
import { range, sum } from "./numbers.mjs";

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

function boxOf(head, row, anchor, column, line) {
  const [x1, x2] = HEADS[head.kind].edges(head, row, 0, anchor).map((edge) => edge + column);
  const [y1, y2] = HEADS[head.kind].edges(head, row, 1, anchor).map((edge) => edge + line);
  return [x1, y1, x2, y2].map((edge) => edge * head.stride);
}

/** Returns a row whose scores are final, and lie `step` apart. */
function scoredRow(data, first, step, classes, box) {
  return { best: placeOfLargest(data, first, step, classes), score: (classId) => data[first + classId * step], box };
}

/** Yields each row of a raw head. A split head has only its boxes there, and its final scores in `classes`. */
function* rowsOfHead(head, { data, dims }, classes) {
  const anchors = head.anchors ?? [null];
  const [, channels, lines, columns] = dims;
  const cells = lines * columns;
  for (const [slot, anchor] of anchors.entries()) {
    for (let cell = 0; cell < cells; cell++) {
      const start = (part) => ((slot * channels) / anchors.length + head.channels[part][0]) * cells + cell;
      const row = (part, place = 0) => data[start(part) + place * cells];
      const box = () => boxOf(head, row, anchor, cell % columns, Math.floor(cell / columns));
      if (classes) {
        yield scoredRow(classes.data, slot * head.classes * cells + cell, cells, head.classes, box);
      } else {
        const score = (classId) => HEADS[head.kind].score(head, row, sigmoid(row("classes", classId)));
        yield { best: placeOfLargest(data, start("classes"), cells, head.classes), score, box };
      }
    }
  }
}

export const boxAt = (boxes, row) => Array.from(boxes.data.subarray(4 * row, 4 * row + 4));

function* decodedRows({ boxes, scores }) {
  const [, rows, classes] = scores.dims;
  for (let row = 0; row < rows; row++) yield scoredRow(scores.data, row * classes, 1, classes, () => boxAt(boxes, row));
}

/** Ultralytics' one output has a centre, a size and the scores in each column. */
function* rowsOfOneTable({ data, dims: [, width, rows] }) {
  for (let row = 0; row < rows; row++) {
    const edge = (axis, side) => data[axis * rows + row] + (side * data[(axis + 2) * rows + row]) / 2;
    yield scoredRow(data, 4 * rows + row, rows, width - 4, () => [edge(0, -1), edge(1, -1), edge(0, 1), edge(1, 1)]);
  }
}

/** Returns lists of rows. Each row has its best class, and functions for a class's score and for its box. */
export function rowsIn(outputs, { output_kind: kind, outputs: heads }) {
  if (kind === "decoded") return [decodedRows(outputs)];
  if (kind === "ultralytics") return [rowsOfOneTable(outputs.output0)];
  if (kind === "heads") return heads.map((head) => rowsOfHead(head, outputs[head.name]));
  return heads.map((head) => rowsOfHead(head, outputs[`${head.name}_boxes`], outputs[`${head.name}_classes`]));
}
