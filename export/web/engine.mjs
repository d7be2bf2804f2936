// Chooses what runs the model, and runs it. In a browser, this is the part inside the worker.
import { decodeImage, storedPixels } from "./images.mjs";
import { Pipeline } from "./pipeline.mjs";
import { RUNTIME } from "./places.mjs";
import { testStages, timePerImage } from "./self-test.mjs";

/** Each backend has a build of its own, and a visitor fetches only the one that is used. */
function runtimeFor(backend) {
  if (globalThis.process?.versions?.node) return import("onnxruntime-web");
  return import(new URL(`ort.${backend}.min.mjs`, RUNTIME)).catch(() => {
    throw new Error(`ONNX Runtime is not at ${RUNTIME}. Run "npm install" in web/.`);
  });
}

export class Engine {
  #read;
  #decode;
  #pipeline;
  // Why WebGPU is not used, in a browser that has it.
  #objection = "";

  /** `read` turns the name of one of the export's files into its bytes, and `decode` an image's into pixels. */
  constructor(read, decode = decodeImage) {
    this.#read = read;
    this.#decode = decode;
  }

  /** Returns the self-test's result on WebGPU, if the browser has that and it passes. */
  async #passOnGpu(read) {
    if (!(await globalThis.navigator?.gpu?.requestAdapter().catch(() => null))) return null;
    const test = await this.#test(read, "webgpu");
    if (test.passed) return test;
    this.#objection = `WebGPU is not used, since its self-test gave: ${test.verdict}`;
    await test.pipeline?.session.release();
    return null;
  }

  #test(read, backend) {
    return testStages(read, this.#decode, async () => Pipeline.load(read, await runtimeFor(backend), backend));
  }

  /** Returns a reader that fetches each file only once. */
  #keepingReader() {
    const files = {};
    return (name) => (files[name] ??= this.#read(name));
  }

  async load(wanted) {
    const read = this.#keepingReader();
    const onGpu = wanted === "wasm" ? null : await this.#passOnGpu(read);
    this.#pipeline = onGpu?.pipeline ?? (await Pipeline.load(read, await runtimeFor("wasm"), "wasm"));
    return { backend: onGpu ? "webgpu" : "wasm", objection: this.#objection, record: this.#pipeline.record };
  }

  /** Takes a Blob, a bitmap, which it closes, or pixels. */
  async detect(image, score) {
    const isFile = image instanceof Blob;
    const pixels = image.data ? image : await (isFile ? this.#decode(image) : storedPixels(image));
    return this.#pipeline.detect(pixels, score);
  }

  /** Tests this device against the folder's check/. Returns whether it passed, and the lines to show. */
  async selfTest() {
    const read = this.#keepingReader();
    const onGpu = await this.#passOnGpu(read);
    const test = onGpu ?? (await this.#test(read, "wasm"));
    // After some failures there is nothing to time.
    const time = await timePerImage(test).catch(() => "");
    const lines = [test.verdict, time && `${time}, on ${onGpu ? "WebGPU" : "WebAssembly"}`, this.#objection];
    return { passed: test.passed, lines: lines.filter(Boolean) };
  }
}
