// Runs a folder that `yolotiny export` wrote, in a browser or in Node.
//
//   const detector = await Detector.load("model-folder/");
//   const detections = await detector.detect(document.querySelector("img"), { score: 0.3 });
import { connect } from "./calls.mjs";
import { AS_STORED } from "./images.mjs";
import { MODEL } from "./places.mjs";

export { decodeImage, pixelsOf } from "./images.mjs";

const TAKEN = "an image, video or canvas element, an ImageBitmap, ImageData or a Blob";

/** Returns a function from the name of a file in the folder at `url` to its bytes. */
export function readerAt(url) {
  const folder = new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  return async (name) => {
    const address = new URL(name, folder);
    const refuse = (cause) => {
      throw new Error(`${address} ${cause}. Check the folder's address, and load it again.`);
    };
    const response = await fetch(address).catch(() => refuse("cannot be fetched"));
    if (!response.ok) refuse(`cannot be fetched (${response.status})`);
    return new Uint8Array(await response.arrayBuffer().catch(() => refuse("was cut short on its way")));
  };
}

/** Returns a function that calls the engine's methods, and one that ends it. Node has no page to keep free. */
async function startEngine(folder) {
  const read = typeof folder === "function" ? folder : readerAt(folder);
  if (!globalThis.Worker) {
    const engine = new (await import("./engine.mjs")).Engine(read);
    return { call: (name, ...values) => engine[name](...values), close() {} };
  }
  const worker = new Worker(new URL("./worker.mjs", import.meta.url), { type: "module" });
  const call = connect(worker, { read });
  const close = () => {
    worker.terminate();
    worker.onerror({ message: "The detector was closed." });
  };
  return { call, close };
}

async function withPixels(source) {
  if (source.localName === "img") {
    await source.decode().catch(() => Promise.reject(new Error(`The image ${source.src} did not load.`)));
  }
  if (source.localName === "video" && source.readyState < source.HAVE_CURRENT_DATA) {
    throw new Error("The video has no frame yet. Wait for its loadeddata event.");
  }
  return source;
}

/** Returns an image in a form that can be sent to the worker. The caller's own bitmap stays usable. */
async function sendable(source) {
  if (source instanceof Blob) return source;
  if (source?.data) {
    const { data, width, height } = source;
    if (!data.length || data.length !== 4 * width * height) throw new TypeError("Pixels need four bytes each: RGBA.");
    return { data, width, height };
  }
  if (typeof source !== "object" || !source) throw new TypeError(`detect takes ${TAKEN}, and not ${source}.`);
  return createImageBitmap(await withPixels(source), AS_STORED).catch((error) => {
    throw new TypeError(`detect takes ${TAKEN} that has pixels. ${error.message}`);
  });
}

export class Detector {
  #engine;

  /** `folder` is the export's URL, or a function from a file's name to its bytes. `backend: "wasm"` skips WebGPU. */
  static async load(folder = MODEL, { backend } = {}) {
    const engine = await startEngine(folder);
    try {
      return new Detector(engine, await engine.call("load", backend));
    } catch (error) {
      engine.close();
      throw error;
    }
  }

  constructor(engine, { backend, objection, record }) {
    this.#engine = engine;
    /** "webgpu" or "wasm". */
    this.backend = backend;
    /** Why WebGPU is not used, in a browser that has it. */
    this.objection = objection;
    /** The content of export.json. */
    this.record = record;
  }

  /** Returns [{ label, class_id, score, box }], best first. A `score` replaces the stored confidence thresholds. */
  async detect(source, options = {}) {
    const { score, ...others } = typeof options === "number" ? { score: options } : options;
    if (Object.keys(others).length) throw new TypeError(`detect has no option ${Object.keys(others)}, only score.`);
    if (score !== undefined && !(score >= 0 && score <= 1)) throw new RangeError("score must be from 0 to 1.");
    return this.#engine.call("detect", await sendable(source), score);
  }

  /** Ends the worker, and frees its memory. */
  close() {
    this.#engine.close();
  }
}

/** Tests this browser against the folder's check/. Returns whether it passed, and the lines to show. */
export async function selfTest(folder = MODEL) {
  const engine = await startEngine(folder);
  return engine.call("selfTest").finally(engine.close);
}
