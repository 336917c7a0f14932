// DOM helpers. Names reach the page only as text nodes and attribute values, never as markup.
const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 16;

export const getElement = (id) => document.getElementById(id);
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
export const formatPercent = (probability) => `${Math.round(100 * probability)}%`;

// Assigning equal text would still cause a layout, which is slow with hundreds of images.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Renders one child of `parent` for each item. Children are reused by item ID, which keeps focus and loaded images.
export function renderList(parent, items, createChild, updateChild = () => {}) {
  const ids = new Set(items.map((item) => item.id));
  const childrenById = new Map();
  for (const child of [...parent.children]) {
    if (ids.has(child.dataset.id)) childrenById.set(child.dataset.id, child);
    else child.remove();
  }
  let nextChild = parent.firstElementChild;
  for (const item of items) {
    const child = childrenById.get(item.id) ?? createChild(item);
    child.dataset.id ??= item.id;
    updateChild(child, item);
    if (child === nextChild) nextChild = child.nextElementSibling;
    else parent.insertBefore(child, nextChild);
  }
}

// After a deletion another button moves under the pointer, so the second click is matched by position and time.
export function suppressDoubleClicks() {
  let previousClick = null;
  const filterClick = (event) => {
    const isPointerClick = event.detail > 0;
    if (!isPointerClick || event.target.matches("input, select, option")) return;
    const isRepeat =
      previousClick !== null &&
      event.timeStamp - previousClick.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(event.clientX - previousClick.clientX, event.clientY - previousClick.clientY) < DOUBLE_CLICK_PIXELS;
    // `detail` follows the system's double-click interval, and some touch browsers leave it at 1.
    if (event.detail > 1 || isRepeat) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      previousClick = event;
    }
  };
  document.addEventListener("click", filterClick, { capture: true });
}
