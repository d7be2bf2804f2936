// Makes a folder that a static host can serve as it is: npm run site -- FOLDER
import { existsSync, readdirSync, readFileSync, statSync } from "node:fs";
import { copyFile, mkdir, writeFile } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

import { MODEL, RUNTIME } from "./places.mjs";

// The two builds that engine.mjs chooses from, each with the files that it loads.
const BUILDS = { wasm: "ort-wasm-simd-threaded", webgpu: "ort-wasm-simd-threaded.asyncify" };
const FOR_NODE = ["web/check.mjs", "web/site.mjs", "web/package.json", "web/places.mjs"];
const PLACES = `// Where the model and ONNX Runtime lie, seen from this file.
export const MODEL = new URL("model/", import.meta.url);
export const RUNTIME = new URL("runtime/", import.meta.url);
`;

/** Returns each file of the site, with the one to copy. */
function contents() {
  const record = JSON.parse(readFileSync(new URL("export.json", MODEL)));
  const names = Object.keys(record.files);
  const page = names.filter((name) => name.startsWith("web/") && !FOR_NODE.includes(name));
  // The self-test decides whether WebGPU is used.
  const model = ["export.json", record.model, "sample.npy", ...names.filter((name) => name.startsWith("check/"))];
  const filesOf = ([backend, core]) => [`ort.${backend}.min.mjs`, `${core}.mjs`, `${core}.wasm`];
  const runtime = Object.entries(BUILDS).flatMap(filesOf);
  return [
    ...page.map((name) => [name.slice("web/".length), new URL(name, MODEL)]),
    ...model.map((name) => [`model/${name}`, new URL(name, MODEL)]),
    ...runtime.map((name) => [`runtime/${name}`, new URL(name, RUNTIME)]),
  ];
}

async function main([name, ...others]) {
  if (!name || others.length) throw new Error("Name the folder to make: npm run site -- FOLDER");
  if (!existsSync(RUNTIME)) throw new Error('ONNX Runtime is not installed. Run "npm install" first.');
  // npm has left the folder in which the user typed the command.
  const site = resolve(process.env.INIT_CWD ?? ".", name);
  if (existsSync(site) && readdirSync(site).length) {
    throw new Error(`${site} is not empty, so it is left alone. Remove it, or name another folder.`);
  }
  const files = contents();
  const missing = files.find(([, source]) => !existsSync(source));
  if (missing) throw new Error(`${fileURLToPath(missing[1])} is missing. Export again, and run "npm install".`);
  for (const [file, source] of files) {
    await mkdir(dirname(join(site, file)), { recursive: true });
    await copyFile(source, join(site, file));
  }
  await writeFile(join(site, "places.mjs"), PLACES);
  const bytes = files.reduce((total, [, source]) => total + statSync(source).size, 0);
  console.log(`Wrote ${site}, ${(bytes / 1e6).toFixed(0)} MB. Publish it as it is.`);
}

await main(process.argv.slice(2)).catch((error) => {
  console.error(`error: ${error.message}`);
  process.exitCode = 2;
});
