// Uses an export's page in Chromium as a person would, and prints what happened as JSON.
//   node page.mjs URL IMAGE NOT_AN_IMAGE WEBCAM_FILE SCREENSHOT
import { readFile } from "node:fs/promises";

import { chromium } from "playwright-core";

const [url, image, notAnImage, webcamFile, screenshot] = process.argv.slice(2);
const webcamFlags = ["device", "ui"].map((part) => `--use-fake-${part}-for-media-stream`);
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: [...webcamFlags, `--use-file-for-fake-video-capture=${webcamFile}`],
});
const page = await browser.newPage();
page.setDefaultTimeout(120_000);
const seen = { requests: [], errors: [] };
page.on("request", (request) => seen.requests.push(request.url()));
page.on("pageerror", (error) => seen.errors.push(error.message));
page.on("console", (message) => message.type() === "error" && seen.errors.push(message.text()));

const status = (pattern) => page.locator("#status", { hasText: pattern }).innerText();
const captions = () => page.locator("#found li").allInnerTexts();

async function drop(path) {
  const bytes = [...(await readFile(path))];
  const dataTransfer = await page.evaluateHandle((values) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(values)], "dropped.jpg"));
    return transfer;
  }, bytes);
  await page.dispatchEvent("body", "drop", { dataTransfer });
}

await page.goto(url);
await status(/Ready/);
await drop(image);
await status(/found in/);
seen.dropped = await captions();
await page.screenshot({ path: screenshot, fullPage: true });
await page.setInputFiles("#file", notAnImage);
seen.refusal = await status(/Error/);
await page.click("#webcam");
await status(/found in/);
seen.webcam = await captions();
await page.click("#check");
seen.check = await status(/pass|fail/);
seen.title = await page.title();
console.log(JSON.stringify(seen));
await browser.close();
