// Renders the server's state, and binds the controls to requests.
import { captureImage, clearPad, hasImage, isCameraOn, watchImage } from "./capture.js";
import { post, sendRequest, state, uploadImages, watchState } from "./client.js";
import { cloneTemplate, createElement, formatPercent, getElement, renderList, setText, suppressDoubleClicks } from "./dom.js";
import { showErrors, showLastChange } from "./status.js";

const MAX_PROBABILITY_ROWS = 10;
const CAMERA_INTERVAL_MS = 150;

let isAddingImage = false;
let isClassifying = false;
let isPredictionStale = false;
let cameraTimer = null;

function getHint() {
  if (!state?.canPredict) return "Name two classes, and give each an example: draw it, upload it or use the camera.";
  return hasImage() ? "If this is wrong, add the image to its true class." : "Draw something to see the prediction.";
}

function createProbabilityRow([name, probability]) {
  const row = createElement("li");
  row.append(
    createElement("span", { textContent: name }),
    createElement("progress", { value: probability }),
    createElement("span", { textContent: formatPercent(probability) }),
  );
  return row;
}

function updateAddButtons() {
  for (const button of document.querySelectorAll(".add, #keep")) button.disabled = isAddingImage || !hasImage();
}

// At most one request is in flight. A change during that request causes one more.
async function updatePrediction() {
  updateAddButtons();
  if (isAddingImage) return;
  getElement("hint").textContent = getHint();
  isPredictionStale = isClassifying;
  if (isClassifying) return;
  clearTimeout(cameraTimer);
  isClassifying = true;
  const reply = state?.canPredict && hasImage() ? await post("classify", {}, [captureImage()]) : { errors: [] };
  isClassifying = false;
  const probabilities = reply.probabilities?.slice(0, MAX_PROBABILITY_ROWS) ?? [];
  getElement("probabilities").replaceChildren(...probabilities.map(createProbabilityRow));
  if (reply.errors.length > 0) getElement("hint").textContent = reply.errors.join(" ");
  if (isPredictionStale) updatePrediction();
  else if (isCameraOn()) cameraTimer = setTimeout(updatePrediction, CAMERA_INTERVAL_MS);
}

async function addCurrentImage(classId) {
  isAddingImage = true;
  updateAddButtons();
  const wasAdded = await uploadImages([captureImage()], classId);
  isAddingImage = false;
  if (wasAdded) clearPad();
  else updatePrediction();
}

function bindFileInput(input, classId) {
  input.onchange = () => {
    uploadImages([...input.files], classId);
    input.value = "";
  };
}

// Sends the form's name with `fields`, and shows a refusal below its input.
function bindNameForm(form, action, fields, onSuccess) {
  const input = form.querySelector("input");
  const output = form.querySelector("output");
  input.oninput = () => output.replaceChildren();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const name = input.value;
    const reply = await sendRequest(action, { ...fields, name }, (errors) => output.replaceChildren(...errors));
    if (reply?.ok) onSuccess(name);
    else if (reply && !form.isConnected) showErrors(reply.errors);
  };
}

function getThumbnailProperties(image) {
  return { loading: "lazy", src: `images/${image.id}.png`, alt: image.name };
}

function createExample(image) {
  const button = createElement("button", { title: `${image.name}: click to remove its label` });
  button.onclick = () => sendRequest("label-image", { imageId: image.id });
  button.append(createElement("img", getThumbnailProperties(image)));
  return button;
}

function bindRenameForm(card, classId) {
  const form = card.querySelector("form");
  const input = form.querySelector("input");
  const renameButton = card.querySelector(".rename");
  renameButton.onclick = () => {
    form.hidden = false;
    input.value = card.querySelector("strong").textContent;
    input.focus();
    input.select();
  };
  form.onreset = () => {
    form.hidden = true;
    form.querySelector("output").replaceChildren();
    renameButton.focus();
  };
  form.onkeydown = (event) => {
    if (event.key === "Escape") form.reset();
  };
  bindNameForm(form, "rename-class", { classId }, () => form.reset());
}

function createClassCard({ id: classId, saved }) {
  const card = cloneTemplate("class-template");
  card.querySelector(".add").onclick = () => addCurrentImage(classId);
  card.querySelector(".delete").onclick = () => sendRequest("delete-class", { classId });
  card.querySelector(".delete").hidden = saved;
  bindFileInput(card.querySelector("input[type=file]"), classId);
  bindRenameForm(card, classId);
  return card;
}

function updateClassCard(card, { name, saved }, examples) {
  card.querySelector("strong").textContent = name;
  renderList(card.querySelector(".examples"), examples, createExample);
  const note = card.querySelector(".example-note");
  note.textContent = saved ? "It has saved examples." : "No examples yet, so the predictor leaves it out.";
  note.hidden = !saved && examples.length > 0;
}

// A closed select fires `change` for every arrow or letter key, so a choice by keyboard needs confirmation.
function bindClassSelect(figure, imageId) {
  const select = figure.querySelector("select");
  const confirmButton = figure.querySelector(".confirm");
  let isKeyboardInput = false;

  const cancelChoice = () => {
    select.selectedIndex = 0;
    confirmButton.hidden = true;
    isKeyboardInput = false;
  };
  const assignLabel = async () => {
    const classId = select.value;
    const shouldMoveFocus = isKeyboardInput;
    cancelChoice();
    await sendRequest("label-image", { imageId, classId });
    if (shouldMoveFocus && !figure.isConnected) document.querySelector("figure.next select")?.focus();
  };

  select.onpointerdown = cancelChoice;
  select.onkeydown = (event) => {
    isKeyboardInput = true;
    if (event.key === "Escape") cancelChoice();
    if (event.key === "Enter" && select.value) {
      event.preventDefault();
      assignLabel();
    }
  };
  select.onchange = () => {
    confirmButton.hidden = !select.value;
    confirmButton.textContent = `Label as ${select.selectedOptions[0].text}`;
    if (select.value && !isKeyboardInput) assignLabel();
  };
  confirmButton.onmousedown = (event) => event.preventDefault(); // Safari would move the focus out of the figure.
  confirmButton.onclick = assignLabel;
  figure.addEventListener("focusout", (event) => {
    if (!figure.contains(event.relatedTarget)) cancelChoice();
  });
}

function createImageFigure(image) {
  const figure = cloneTemplate("image-template");
  Object.assign(figure.querySelector("img"), getThumbnailProperties(image), { title: image.name });
  figure.querySelector(".delete").onclick = () => sendRequest("delete-image", { imageId: image.id });
  bindClassSelect(figure, image.id);
  return figure;
}

function updateImageFigure(figure, { id, prediction }, classListKey) {
  const [nameSpan, probabilitySpan] = figure.querySelectorAll("figcaption span");
  setText(nameSpan, prediction ? prediction[0] : "");
  setText(probabilitySpan, prediction ? formatPercent(prediction[1]) : "");
  figure.classList.toggle("next", id === state.suggestedImageId);
  if (figure.classListKey === classListKey) return;
  figure.classListKey = classListKey;
  const options = state.classes.map((entry) => new Option(entry.name, entry.id));
  figure.querySelector("select").replaceChildren(new Option("Label as…", ""), ...options);
  figure.querySelector(".confirm").hidden = true;
}

function renderState() {
  const imagesByClassId = Map.groupBy(state.images, (image) => image.classId);
  const classListKey = JSON.stringify(state.classes);
  getElement("title").textContent = state.title;
  getElement("save").disabled = !state.canPredict;
  renderList(getElement("classes"), state.classes, createClassCard, (card, entry) =>
    updateClassCard(card, entry, imagesByClassId.get(entry.id) ?? []),
  );
  renderList(getElement("unlabelled"), imagesByClassId.get(null) ?? [], createImageFigure, (figure, image) =>
    updateImageFigure(figure, image, classListKey),
  );
  showLastChange(state.undoDescription);
  updatePrediction();
}

async function savePredictor() {
  const reply = await sendRequest("predictor", { revisionId: state.revisionId });
  if (!reply?.ok) return;
  const url = URL.createObjectURL(reply.blob);
  createElement("a", { href: url, download: "predictor.safetensors" }).click();
  URL.revokeObjectURL(url);
}

function undoChange() {
  if (state?.undoDescription) sendRequest("undo", { revisionId: state.revisionId });
}

function handleUndoShortcut(event) {
  const isShortcut = (event.ctrlKey || event.metaKey) && event.key === "z" && !event.shiftKey && !event.repeat;
  if (isShortcut && !event.target.matches("form input")) undoChange();
}

suppressDoubleClicks();
bindNameForm(getElement("new-class"), "add-class", {}, (name) => {
  if (getElement("name").value === name) getElement("name").value = "";
});
bindFileInput(getElement("upload"), null);
getElement("keep").onclick = () => addCurrentImage(null);
getElement("save").onclick = savePredictor;
getElement("undo").onclick = undoChange;
document.addEventListener("keydown", handleUndoShortcut);
watchImage(updatePrediction);
watchState(renderState);
