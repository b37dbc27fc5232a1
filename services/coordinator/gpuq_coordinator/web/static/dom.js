// Builds and updates elements. Strings only ever become text, never markup.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) set(element, name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

// A heading is text, or a whole <th>.
export function table(headings, rows) {
  const head = h("tr", {}, headings.map((each) => (each.nodeName ? each : h("th", { scope: "col" }, each))));
  for (const row of rows) {
    [...row.children].forEach((cell, index) => (cell.dataset.label = head.children[index].textContent));
  }
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows));
}

// Changes only what differs, so that focus, selection and scrolling outlast a refresh.
// An element with data-key keeps its identity; one with data-own looks after its own children.
export function update(parent, children) {
  const wanted = h("div", {}, children);
  const keyed = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const keys = new Set([...wanted.children].map((child) => child.dataset.key));
  for (const [key, child] of keyed) if (key && !keys.has(key)) child.remove();
  let next = parent.firstChild;
  for (const fresh of [...wanted.childNodes]) {
    const key = fresh.dataset?.key;
    const old = key ? keyed.get(key) : !next?.dataset?.key && next;
    if (!old || old.nodeName !== fresh.nodeName) {
      parent.insertBefore(fresh, next);
      continue;
    }
    if (old !== next && key) {
      while (next && next !== old && !next.dataset?.key) next = drop(next);
    }
    if (old === next) next = old.nextSibling;
    else parent.insertBefore(old, next);
    if (!old.isEqualNode(fresh)) mend(old, fresh);
  }
  while (next) next = drop(next);
}

function drop(node) {
  const after = node.nextSibling;
  node.remove();
  return after;
}

function mend(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
  } else if (!("own" in fresh.dataset)) {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) set(old, name, value);
    }
    update(old, [...fresh.childNodes]);
  }
}

function set(element, name, value) {
  // The content security policy allows a style only through this property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value === true ? "" : value);
}

// The address of the present view, with some of its query changed. A null takes a name out.
export function addressWith(changes) {
  const [path, text] = location.hash.split("?");
  const query = new URLSearchParams(text);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) query.delete(name);
    else query.set(name, value);
  }
  return `${path || "#/fleet"}?${query}`;
}

// A row of links that each set `name` in the query. `options` are pairs of a value and a label.
export function choices(title, name, options, current) {
  const link = ([value, label]) => h("a", { href: addressWith({ [name]: value }), "aria-current": value === current && "true" }, label);
  return h("nav", { class: "choices", "aria-label": title }, options.map(link));
}
