// What every view needs of the document.

export function byId(id) {
  return document.getElementById(id);
}

export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Makes `text` all that the element holds. */
export function setText(element, text) {
  if (element.firstChild === null) {
    element.append(text);
  } else {
    updateTextNode(element.firstChild, text);
  }
}

/** Changes only the end that differs, since assigning the whole text would drop the reader's selection. */
export function updateTextNode(node, text) {
  const old = node.data;
  if (old === text) return;
  let shared = 0;
  while (shared < old.length && old[shared] === text[shared]) shared += 1;
  node.replaceData(shared, old.length - shared, text.slice(shared));
}

/** Has a screen reader say something that sighted readers can see for themselves. */
export function announce(text) {
  byId("announcement").textContent = text;
}
