// The webcam, a frame at a time.

import { byId, element } from "./dom.js";
import * as problem from "./problem.js";

const CAUSES = {
  NotAllowedError: "Allow this page to use the camera in the browser's site settings.",
  NotFoundError: "No camera is connected.",
  NotReadableError: "Another program may be using it.",
};

const button = byId("camera");
const video = element("video", { muted: true, playsInline: true });
const canvas = element("canvas");
let starting = false;

export const isOn = () => video.srcObject !== null && !starting;

export function onStart(callback) {
  button.onclick = async () => {
    if (starting) return;
    if (isOn()) stop();
    else if (await start()) callback();
  };
}

async function start() {
  starting = true;
  try {
    if (!navigator.mediaDevices) throw new Error("Browsers offer it only on localhost or over HTTPS.");
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment", width: 1280 } });
    video.srcObject.getVideoTracks()[0].onended = stop;
    await video.play();
    button.lastChild.textContent = "Stop";
    return true;
  } catch (error) {
    stop();
    problem.show("The webcam did not start", CAUSES[error.name] ?? error.message);
    return false;
  } finally {
    starting = false;
  }
}

export function stop() {
  for (const track of video.srcObject?.getTracks() ?? []) track.stop();
  video.srcObject = null;
  button.lastChild.textContent = "Webcam";
}

// Null if the camera was stopped meanwhile. It waits while the tab is hidden.
export async function frame() {
  await new Promise(requestAnimationFrame);
  if (!isOn()) return null;
  Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new File([await new Promise((done) => canvas.toBlob(done, "image/jpeg", 0.9))], "webcam.jpg");
}
