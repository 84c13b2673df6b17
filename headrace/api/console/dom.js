// Building and updating elements. Strings always go in as text, so nothing that a model writes becomes markup.

export const byId = id => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Leaves equal text alone, which keeps a selection and keeps screen readers quiet. */
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

/** An element with no text is hidden. */
export function showText(element, text) {
  setText(element, text);
  element.hidden = !text;
}

/** Hands the keyboard's focus to `heir` if the element has it. */
export function setHidden(element, isHidden, heir) {
  if (isHidden && element.contains(document.activeElement)) heir.focus({preventScroll: true});
  element.hidden = isHidden;
}

/**
 * Returns a function that shows a list of items in `parent`. Each item keeps its element, and so its focus.
 * `createView(item)` gives `{element, update(item, index)}`.
 */
export function keyedList(parent, createView, keyOf = item => item) {
  const views = new Map();
  return items => {
    const keys = new Set(items.map(keyOf));
    for (const [key, view] of views) {
      if (keys.has(key)) continue;
      view.element.remove();
      views.delete(key);
    }
    items.forEach((item, index) => {
      const key = keyOf(item);
      if (!views.has(key)) views.set(key, createView(item));
      const {element, update} = views.get(key);
      if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
      update?.(item, index);
    });
  };
}
