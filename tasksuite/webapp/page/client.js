// Requests to the server, which holds all state. Changes are queued, so replies arrive in order.
import { clearErrors, hideProgress, showErrors, showOffline, showProgress } from "./status.js";

const MIN_BATCH_FILES = 8;
const MAX_BATCH_COUNT = 20; // Every batch updates all predictions, so a large upload uses larger batches.
const MAX_BATCH_BYTES = 120 * 2 ** 20; // Leaves room for the form's encoding within the server's 128 MiB.
const POLL_INTERVAL_MS = 2000;

export let state = null;
let onStateChange = () => {};
let queueTail = Promise.resolve();
const pendingKeys = new Set();

// Resolves to the reply's JSON, or to `blob` for a download, with `ok`. It never rejects.
export async function post(action, fields = {}, files = []) {
  const body = new FormData();
  for (const [key, value] of Object.entries(fields)) if (value !== null) body.append(key, value);
  for (const file of files) body.append("images", file);
  try {
    const response = await fetch(action, { method: "POST", body, headers: { "X-Tasksuite": "1" } });
    const { ok, status } = response;
    showOffline(false);
    if (response.headers.get("Content-Type") === "application/json") return { ok, ...(await response.json()) };
    if (ok) return { ok, blob: await response.blob(), errors: [] };
    return { ok, errors: [`The server refused the request with status ${status}.`] };
  } catch {
    return { ok: false, isUnanswered: true, errors: ["The request got no reply from the server."] };
  }
}

function applyReply(reply) {
  if (!reply.state) return;
  if (state && state.workspaceId !== reply.state.workspaceId) {
    showErrors(["The server was restarted. Classes and images that were not saved are gone."]);
  }
  state = reply.state;
  onStateChange();
}

// Resolves to the result of `task`, or to null if a task with the same `key` is still pending.
function enqueueTask(key, task) {
  if (pendingKeys.has(key)) return Promise.resolve(null);
  pendingKeys.add(key);
  const result = queueTail.then(task).finally(() => pendingKeys.delete(key));
  queueTail = result.catch(reportError);
  return result;
}

// Resolves to the reply, or to null for a duplicate of a pending request. `onErrors` receives the error messages.
export function sendRequest(action, fields, onErrors = showErrors) {
  clearErrors();
  return enqueueTask(JSON.stringify([action, fields]), async () => {
    showProgress("Working…");
    const reply = await post(action, fields);
    hideProgress();
    applyReply(reply);
    onErrors(reply.errors);
    return reply;
  });
}

function splitIntoBatches(files) {
  const maxFiles = Math.max(MIN_BATCH_FILES, Math.ceil(files.length / MAX_BATCH_COUNT));
  const batches = [];
  let batchBytes = Infinity;
  for (const file of files) {
    if (batchBytes + file.size > MAX_BATCH_BYTES || batches.at(-1).length === maxFiles) {
      batches.push([]);
      batchBytes = 0;
    }
    batches.at(-1).push(file);
    batchBytes += file.size;
  }
  return batches;
}

// Resolves to whether every file was added. `classId` is null for unlabelled images.
export function uploadImages(files, classId) {
  const uploadId = crypto.randomUUID();
  const acceptedFiles = files.filter((file) => file.size <= MAX_BATCH_BYTES);
  const oversizedFiles = files.filter((file) => file.size > MAX_BATCH_BYTES);
  clearErrors();
  showErrors(oversizedFiles.map((file) => `${file.name} is larger than ${MAX_BATCH_BYTES / 2 ** 20} MiB. Reduce its size.`));
  return enqueueTask(uploadId, async () => {
    let sentCount = 0;
    let errorCount = oversizedFiles.length;
    for (const batch of splitIntoBatches(acceptedFiles)) {
      showProgress(`Adding images: ${sentCount} of ${acceptedFiles.length}`, sentCount / acceptedFiles.length);
      const reply = await post("add-images", { classId, uploadId }, batch);
      applyReply(reply);
      showErrors(reply.errors);
      errorCount += reply.errors.length;
      if (!reply.ok) {
        if (files.length > 1) showErrors([`The upload stopped after ${sentCount} of ${acceptedFiles.length} files.`]);
        break;
      }
      sentCount += batch.length;
    }
    hideProgress();
    return errorCount === 0;
  });
}

function refreshState() {
  return enqueueTask("state", async () => {
    const reply = await post("state", { revisionId: state?.revisionId ?? null });
    showOffline(Boolean(reply.isUnanswered));
    applyReply(reply);
  });
}

// Calls `listener` after every change of `state`. Polling finds a restart of the server, and changes from other tabs.
export function watchState(listener) {
  onStateChange = listener;
  const refreshIfVisible = () => document.hidden || refreshState();
  document.addEventListener("visibilitychange", refreshIfVisible);
  setInterval(refreshIfVisible, POLL_INTERVAL_MS);
  refreshState();
}
