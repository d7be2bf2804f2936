// Where the model and ONNX Runtime lie, seen from this file. A published folder has its own copy of it.
export const MODEL = new URL("../", import.meta.url);
export const RUNTIME = new URL("node_modules/onnxruntime-web/dist/", import.meta.url);
