// The script of index.html.
import { Detector, decodeImage, selfTest } from "./yolotiny.mjs";

const CAMERA_FAULTS = {
  NotAllowedError: "The webcam is not allowed for this page. Allow it in the address bar.",
  NotFoundError: "No webcam was found. Connect one.",
  NotReadableError: "The webcam cannot be read. Another program may be using it.",
};

const element = (id) => document.getElementById(id);
let detector;
// The user's confidence threshold, once there is one.
let score;
// What the user asked for last. The results of anything earlier are dropped.
let current = { stop() {} };

function say(text, { isWorking = false } = {}) {
  element("status").textContent = text;
  element("working").hidden = !isWorking;
}

function clear() {
  element("view").getContext("2d").reset();
  element("found").replaceChildren();
}

/** Ends what was going on, and starts `work` in its place. */
async function begin(work) {
  current.stop();
  const job = (current = { stop() {} });
  try {
    await work(job);
  } catch (error) {
    if (job !== current) return;
    job.stop();
    clear();
    say(`Error: ${error.message ?? error}`);
  }
}

function drawBox(context, { box: [x1, y1, x2, y2], class_id }, caption, textHeight) {
  const width = context.measureText(caption).width + 4;
  const left = Math.max(Math.min(x1, context.canvas.width - width), 0);
  const top = Math.max(y1 - textHeight, 0);
  context.strokeStyle = context.fillStyle = `hsl(${(class_id * 137) % 360} 90% 65%)`;
  context.strokeRect(x1, y1, x2 - x1, y2 - y1);
  context.fillRect(left, top, width, textHeight);
  context.fillStyle = "black";
  context.fillText(caption, left + 2, top + 1);
}

function draw(image, detections) {
  const context = Object.assign(element("view"), { width: image.width, height: image.height }).getContext("2d");
  const textHeight = Math.max(14, image.width / 45, image.height / 45);
  if (image.data) context.putImageData(image, 0, 0);
  else context.drawImage(image, 0, 0);
  Object.assign(context, { font: `${textHeight - 2}px system-ui`, textBaseline: "top", lineWidth: textHeight / 7 });
  const items = detections.map((one) => {
    const caption = `${one.label} ${one.score.toFixed(2)}`;
    drawBox(context, one, caption, textHeight);
    // As text, whatever a label holds.
    return Object.assign(document.createElement("li"), { textContent: caption });
  });
  element("found").replaceChildren(...items);
}

async function show(job, image) {
  const start = performance.now();
  const detections = await detector.detect(image, { score });
  if (job !== current) return;
  draw(image, detections);
  say(`${detections.length} found in ${(performance.now() - start).toFixed(0)} ms`);
}

async function showPhoto(job, pixels) {
  say("Working.", { isWorking: true });
  job.photo = await pixels;
  await show(job, job.photo);
}

function showFile(file) {
  if (file && detector) begin((job) => showPhoto(job, decodeImage(file)));
}

async function openWebcam(wanted) {
  if (!navigator.mediaDevices) throw new Error("A browser offers its webcam only to localhost or over https.");
  return navigator.mediaDevices.getUserMedia({ video: wanted }).catch((error) => {
    throw new Error(CAMERA_FAULTS[error.name] ?? `The webcam cannot be started: ${error.message}`);
  });
}

async function showWebcam(job, wanted = { facingMode: "environment" }) {
  let track;
  job.isLive = true;
  job.stop = () => {
    track?.stop();
    job.isLive = false;
    element("webcam").textContent = "Start webcam";
  };
  element("webcam").textContent = "Stop webcam";
  say("Waiting for the webcam.", { isWorking: true });
  const stream = await openWebcam(wanted);
  [track] = stream.getVideoTracks();
  // The user may have gone on to something else while the browser asked.
  if (job !== current) return track.stop();
  const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
  const { deviceId } = track.getSettings();
  const lose = () => job === current && begin((next) => waitForWebcam(next, deviceId));
  track.onended = lose;
  await video.play();
  while (job === current) {
    if (track.readyState === "ended") return lose();
    const frame = await createImageBitmap(video);
    await show(job, frame).finally(() => frame.close());
    await new Promise(requestAnimationFrame);
  }
}

function waitForWebcam(job, deviceId) {
  clear();
  say("The webcam was lost. The page goes on when the camera is connected again, or when you start it.");
  navigator.mediaDevices.ondevicechange = async () => {
    const devices = await navigator.mediaDevices.enumerateDevices();
    // Unplugging is a change too, and no other camera may be switched on unasked.
    const isBack = devices.some((device) => device.deviceId === deviceId);
    if (job === current && isBack) begin((next) => showWebcam(next, { deviceId: { exact: deviceId } }));
  };
}

async function test(job) {
  say("Testing.", { isWorking: true });
  const { lines } = await selfTest();
  if (job === current) say(lines.join("\n"));
}

async function load(job) {
  say("Loading the model.", { isWorking: true });
  detector = await Detector.load();
  const { thresholds, output_kind: kind, rows } = detector.record;
  // A graph with its own threshold has nothing below that.
  const built = kind === "boxes" ? Math.min(...(thresholds.class_scores ?? [thresholds.score])) : 0;
  Object.assign(element("least"), { value: thresholds.score, min: Math.max(built, rows.built_in_score ?? 0) });
  element("controls").disabled = false;
  const backend = detector.backend === "webgpu" ? "WebGPU" : "WebAssembly";
  if (job === current) say(`Ready, on ${backend}. ${detector.objection}`);
}

element("file").onchange = ({ target }) => {
  showFile(target.files[0]);
  // Otherwise choosing the same file again would be no change.
  target.value = "";
};
element("least").oninput = ({ target }) => {
  if (!target.value || !target.checkValidity()) return;
  score = target.valueAsNumber;
  const { photo } = current;
  if (photo) begin((job) => showPhoto(job, photo));
};
element("webcam").onclick = () => begin(current.isLive ? () => say("Stopped.") : showWebcam);
element("check").onclick = () => begin(test);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  showFile(event.dataTransfer.files[0]);
};
begin(load);
