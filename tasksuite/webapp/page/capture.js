// The drawing pad and the camera, one of which supplies the current image.
import { createElement, getElement } from "./dom.js";
import { showErrors } from "./status.js";

const pad = getElement("pad");
const video = getElement("video");
const context = pad.getContext("2d");
let hasStrokes = false;
let onImageChange = () => {};

export const isCameraOn = () => !video.hidden;
export const hasImage = () => (isCameraOn() ? video.videoWidth > 0 : hasStrokes);

function captureVideoFrame() {
  const canvas = createElement("canvas", { width: pad.width, height: pad.height });
  const side = Math.min(video.videoWidth, video.videoHeight);
  const left = (video.videoWidth - side) / 2;
  const top = (video.videoHeight - side) / 2;
  canvas.getContext("2d").drawImage(video, left, top, side, side, 0, 0, pad.width, pad.height);
  return canvas;
}

// Returns a PNG file. `toDataURL` is synchronous, so the image is the one on screen at the time of the call.
export function captureImage() {
  const canvas = isCameraOn() ? captureVideoFrame() : pad;
  const bytes = Uint8Array.from(atob(canvas.toDataURL().split(",")[1]), (character) => character.charCodeAt(0));
  return new File([bytes], isCameraOn() ? "photo" : "drawing");
}

export function clearPad() {
  context.fillRect(0, 0, pad.width, pad.height);
  hasStrokes = false;
  onImageChange();
}

function moveBrush(event) {
  context.beginPath();
  context.moveTo(event.offsetX, event.offsetY);
}

function extendStroke(event) {
  context.lineTo(event.offsetX, event.offsetY);
  context.stroke();
  moveBrush(event);
  hasStrokes = true;
  onImageChange();
}

async function toggleCamera() {
  const button = getElement("camera");
  video.srcObject?.getTracks().forEach((track) => track.stop());
  button.disabled = true; // A second request during the permission prompt would leave a stream running.
  try {
    video.srcObject = isCameraOn() ? null : await navigator.mediaDevices.getUserMedia({ video: true });
  } catch (error) {
    showErrors([`The camera cannot be used: ${error.message}.`]);
  }
  button.disabled = false;
  video.hidden = !video.srcObject;
  pad.hidden = isCameraOn();
  button.textContent = isCameraOn() ? "Draw" : "Camera";
  onImageChange();
}

// Calls `listener` after every stroke, and when the source of the image changes.
export function watchImage(listener) {
  onImageChange = listener;
  Object.assign(context, { fillStyle: "white", lineWidth: 7, lineCap: "round" });
  pad.onpointerdown = (event) => {
    pad.setPointerCapture(event.pointerId);
    moveBrush(event);
    extendStroke(event);
  };
  pad.onpointermove = (event) => {
    if (pad.hasPointerCapture(event.pointerId)) extendStroke(event);
  };
  video.onloadeddata = listener;
  getElement("camera").onclick = toggleCamera;
  getElement("clear").onclick = clearPad;
  clearPad();
}
