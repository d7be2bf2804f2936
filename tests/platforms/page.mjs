// Uses an export's page in Chromium as a person would, and prints what happened as JSON.
//   node page.mjs SCENARIO URL WEBCAM_FILE [FILE...]
import { readFile } from "node:fs/promises";

import { chromium } from "playwright-core";

const [scenario, url, webcamFile, ...files] = process.argv.slice(2);
const webcamFlags = ["device", "ui"].map((part) => `--use-fake-${part}-for-media-stream`);
const gpuFlags = process.env.SOFTWARE_WEBGPU ? ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"] : [];
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: [...webcamFlags, `--use-file-for-fake-video-capture=${webcamFile}`, ...gpuFlags],
});
const page = await browser.newPage();
page.setDefaultTimeout(Number(process.env.PATIENCE ?? 120_000));
const seen = { requests: [], errors: [] };
page.on("request", (request) => seen.requests.push(request.url()));
page.on("pageerror", (error) => seen.errors.push(error.message));
page.on("console", (message) => message.type() === "error" && seen.errors.push(message.text()));

const status = (pattern) => page.locator("#status", { hasText: pattern }).innerText();
const captions = () => page.locator("#found li").allInnerTexts();
const bytesOf = async (path) => (await readFile(path)).toString("base64");

// Lets a scenario reach the camera's track, hold back the permission, and count the frames inside the worker.
await page.addInitScript(() => {
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (wanted) => {
    await window.permission;
    const stream = await open(wanted);
    [window.track] = stream.getVideoTracks();
    return stream;
  };
  window.inWorker = 0;
  window.Worker = class extends Worker {
    constructor(...values) {
      super(...values);
      this.addEventListener("message", ({ data }) => (window.inWorker -= Array.isArray(data.result)));
    }
    postMessage(message, transfer) {
      window.inWorker += message.name === "detect";
      super.postMessage(message, transfer);
    }
  };
  window.blobOf = (text) => new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
});

async function shownAfter(action) {
  await page.evaluate(() => (document.getElementById("status").textContent = ""));
  await action();
  await status(/found in/);
  return captions();
}

const choose = (path) => shownAfter(() => page.setInputFiles("#file", path));
const drop = async (path) => {
  const dataTransfer = await page.evaluateHandle((text) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([window.blobOf(text)], "dropped.jpg"));
    return transfer;
  }, await bytesOf(path));
  await page.dispatchEvent("body", "drop", { dataTransfer });
};

const SCENARIOS = {
  async usual(image, notAnImage, screenshot) {
    await status(/Ready/);
    seen.least = await page.inputValue("#least");
    seen.atStored = await shownAfter(() => drop(image));
    seen.atLowest = await shownAfter(() => page.fill("#least", "0.0001"));
    seen.dropped = await shownAfter(() => page.fill("#least", "0.25"));
    await page.screenshot({ path: screenshot, fullPage: true });
    await page.setInputFiles("#file", notAnImage);
    seen.refusal = await status(/Error/);
    seen.afterRefusal = await captions();
    await choose(image);
    seen.webcam = await shownAfter(() => page.click("#webcam"));
    seen.chosen = await page.inputValue("#file");
    await SCENARIOS.check();
    seen.title = await page.title();
  },

  async check() {
    seen.loaded = await status(/Ready|Error|found in/);
    await page.click("#check");
    seen.check = await status(/^(pass|fail)/);
  },

  async images(...paths) {
    seen.loaded = await status(/Ready/);
    seen.captions = [];
    for (const path of paths) seen.captions.push(await choose(path));
    seen.detections = await page.evaluate(async (texts) => {
      const detector = await (await import("./yolotiny.mjs")).Detector.load();
      return Promise.all(texts.map((text) => detector.detect(window.blobOf(text))));
    }, await Promise.all(paths.map(bytesOf)));
  },

  async sources(path) {
    const use = async (text) => {
      const { Detector, pixelsOf } = await import("./yolotiny.mjs");
      const detector = await Detector.load("model");
      const blob = window.blobOf(text);
      const img = Object.assign(new Image(50, 50), { src: URL.createObjectURL(blob) });
      const found = { img: await detector.detect(img) };
      const bitmap = await createImageBitmap(blob);
      found.bitmap = await detector.detect(bitmap);
      const canvas = Object.assign(document.createElement("canvas"), { width: bitmap.width, height: bitmap.height });
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
      const video = Object.assign(document.createElement("video"), { muted: true });
      const refusals = [detector.detect(video), detector.detect("a.jpg"), detector.detect(img, { treshold: 1 })];
      refusals.push(Detector.load("nowhere/"));
      const messages = await Promise.all(refusals.map((one) => one.catch((error) => error.message)));
      video.srcObject = await navigator.mediaDevices.getUserMedia({ video: true });
      await video.play();
      for (const [name, source] of Object.entries({ canvas, video, pixels: pixelsOf(img) })) {
        found[name] = await detector.detect(source);
      }
      return { found, messages };
    };
    Object.assign(seen, await page.evaluate(use, await bytesOf(path)));
  },

  async camera(image) {
    await status(/Ready/);
    await page.evaluate(() => void (window.permission = new Promise((resolve) => (window.allow = resolve))));
    await page.click("#webcam");
    seen.whileAsked = await choose(image);
    await page.evaluate(() => window.allow());
    await page.waitForFunction(() => window.track?.readyState === "ended");
    await shownAfter(() => page.click("#webcam"));
    await page.evaluate(() => window.track.stop());
    seen.lost = [await status(/lost/), await page.innerText("#webcam"), await captions()];
    seen.back = await shownAfter(() => page.evaluate(() => navigator.mediaDevices.dispatchEvent(new Event("devicechange"))));
    await page.click("#webcam");
    await page.evaluate(() => void (window.permission = { then: (_, refuse) => refuse(new DOMException("", "NotAllowedError")) }));
    await page.click("#webcam");
    seen.denied = await status(/Error/);
  },

  async stop() {
    await status(/Ready/);
    await shownAfter(() => page.click("#webcam"));
    const box = await page.locator("#webcam").boundingBox();
    await page.evaluate(() => document.addEventListener("click", () => (window.busyAtStop = window.inWorker)));
    await page.waitForFunction(() => window.inWorker === 0, null, { polling: 1 }).catch(() => {});
    await page.waitForFunction(() => window.inWorker > 0, null, { polling: 1 });
    const start = performance.now();
    await page.mouse.click(box.x + 5, box.y + 5);
    seen.stopped = await page.evaluate(() => [document.getElementById("webcam").textContent, window.track.readyState]);
    seen.milliseconds = performance.now() - start;
    seen.busyAtStop = await page.evaluate(() => window.busyAtStop);
    await page.waitForFunction(() => window.inWorker === 0);
    seen.afterwards = await page.innerText("#status");
  },

  async ownPage() {
    seen.found = JSON.parse(await page.locator("#found", { hasText: "[" }).innerText());
  },
};

await page.goto(url);
await SCENARIOS[scenario](...files).finally(() => console.error(JSON.stringify(seen.errors)));
console.log(JSON.stringify(seen));
await browser.close();
