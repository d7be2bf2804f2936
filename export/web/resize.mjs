// A canvas resizes in its own way, which changes boxes, so this follows OpenCV.
import { clamp, range, roundToEven, sum } from "./numbers.mjs";

const sinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

// For each method, how many pixels it reads on either side, and the weight of one at a distance.
const KERNELS = {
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

/** Returns for each pixel of a resized side its two sources, and the weight of the second out of 2048. */
function linearTaps(from, to) {
  return range(0, to).map((place) => {
    const centre = Math.fround((place + 0.5) * (1 / (to / from)) - 0.5);
    const first = Math.floor(centre);
    return [clamp(first, 0, from - 1), clamp(first + 1, 0, from - 1), roundToEven((centre - first) * 2048)];
  });
}

/** The usual method rounds as OpenCV does on x86. One level can decide which of two boxes NMS keeps. */
function resizeLinearly(image, width, height) {
  const { data } = image;
  const across = linearTaps(image.width, width);
  const resized = new Uint8ClampedArray(width * height * 3);
  let target = 0;
  for (const [above, below, lower] of linearTaps(image.height, height)) {
    const top = 4 * above * image.width;
    const bottom = 4 * below * image.width;
    for (let x = 0; x < width; x++) {
      const [left, right, share] = across[x];
      for (let colour = 0; colour < 3; colour++) {
        const one = 4 * left + colour;
        const other = 4 * right + colour;
        const high = (data[top + one] * (2048 - share) + data[top + other] * share) >> 4;
        const low = (data[bottom + one] * (2048 - share) + data[bottom + other] * share) >> 4;
        resized[target++] = (((high * (2048 - lower)) >> 16) + ((low * lower) >> 16) + 2) >> 2;
      }
    }
  }
  return resized;
}

/** Returns an image's RGB bytes at another size, within one level of OpenCV's. */
export function resize(image, width, height, method) {
  if (method === "linear") return resizeLinearly(image, width, height);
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
