"use strict";
// The page's data, its address, and the pieces that both of its views are made of.
const byId = (id) => document.getElementById(id);
const { systems, seniority, kinds, failures } = JSON.parse(byId("index").textContent);
const named = new Map(failures.map((failure, number) => [failure.id, Object.assign(failure, { number })]));
const tasks = new Map(failures.map((failure) => [failure.task, []]));
for (const failure of failures) tasks.get(failure.task).push(failure);
const EFFECTS = {
  helped: "helped",
  harmed: "harmed",
  "no effect": "no effect",
  invalid: "invalid: the curator gave no valid repair",
  abstained: "abstained: the curator chose to give no hint",
  quarantined: "quarantined: lost to a fault",
  unpaired: "unpaired: a replay with no hint was lost",
};

// Whatever a model or an app wrote enters the page only as a text node, through this function.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function link(href, ...children) {
  return Object.assign(element("a", "", ...children), { href });
}

// A hint keeps its backticks, since it is copied into prompts. A fenced block stays as it is.
function withCode(text, tick = "") {
  const pieces = text.split(/(?<!`)`([^`\n]+)`(?!`)/);
  return pieces.map((piece, place) => (place % 2 ? element("code", "", tick + piece + tick) : piece));
}

// The address is #TRAJECTORY_ID?name=value&…, and either part may be absent. It is the page's only state.
function readAddress() {
  const hash = location.hash.slice(1);
  const decode = (text) => new URLSearchParams(`id=${text.replace(/[+&]/g, encodeURIComponent)}`).get("id");
  const whole = [decode(hash), hash].find((id) => named.has(id) || tasks.has(id));
  if (whole !== undefined) return { id: whole };
  const [id, ...query] = hash.split("?");
  return { ...Object.fromEntries(new URLSearchParams(query.join("?"))), id: decode(id) };
}

function address({ id, ...others }) {
  const query = new URLSearchParams(Object.entries(others).filter(([, value]) => value)).toString();
  return `#${encodeURIComponent(id ?? "")}${query && `?${query}`}`;
}

function badges(row) {
  const u = row.u === null ? "" : `, U ${row.u < 0 ? "" : "+"}${row.u.toFixed(2)}`;
  const replayed = row.repaired !== null && row.hint !== null;
  return element("span", "badges",
    replayed && element("span", row.repaired ? "good" : "quiet", row.repaired ? "repaired" : "not repaired"),
    element("span", { helped: "good", harmed: "bad", "no effect": "quiet" }[row.effect] ?? "warn", EFFECTS[row.effect] + u),
    row.leak && element("span", "warn", "gives the answer away"),
    row.told && element("span", "warn", "saw the check's reason"));
}

function hintOf(row) {
  if (row.hint === null) return null;
  return element("p", "hint", `Step ${row.step}: `, row.hint ? element("q", "", ...withCode(row.hint, "`")) : "no hint");
}
