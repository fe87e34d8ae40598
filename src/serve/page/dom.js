// Making elements. Strings only ever become text nodes or attribute values, so no text is read as markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => void)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes A function is a listener for the event of that name.
 * @param {(Child | Child[])[]} children
 * @returns {E}
 */
function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: (Child | Child[])[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) => dress(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: (Child | Child[])[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Replaces an element's children. The keyboard's focus stays on the control that has the same label.
 * @type {(id: string, ...children: (Child | Child[])[]) => void}
 */
export function fill(id, ...children) {
  const [parent, focused] = [byId(id), document.activeElement];
  const label = parent.contains(focused) && focused?.getAttribute("aria-label");
  parent.replaceChildren();
  dress(parent, {}, children);
  const again = label && parent.querySelector(`[aria-label="${CSS.escape(label)}"]`);
  if (again instanceof HTMLElement) again.focus({ preventScroll: true });
}

/**
 * A drop-down list of values and their labels.
 * @type {(label: string, options: [string, string][], chosen: string, choose: (value: string) => void) => HTMLElement}
 */
export const menu = (label, options, chosen, choose) =>
  html(
    "select",
    { "aria-label": label, change: (event) => choose(event.target.value) },
    options.map(([value, text]) => html("option", { value, selected: value === chosen }, text)),
  );
