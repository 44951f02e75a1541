
// The list of failures, and what each address shows.
const PAGE = 25, MORE = 100, ROWS_LISTED = 2;
const CHOICES = {
  system: systems.map((name) => [name, name]),
  actor: [...new Set(failures.map((failure) => failure.actor))].map((name) => [name, name]),
  kind: kinds.map(({ id, name }) => [id, name.replaceAll("`", "")]),
  outcome: [["repaired", "repaired"], ["unrepaired", "not repaired"], ["stuck", "repaired by no system"]],
  effect: Object.entries(EFFECTS),
};
const FILTERS = [...Object.keys(CHOICES), "search", "leak"];
const TITLE = document.title;
let last = {}, followed = null;

// A value that this report does not have is dropped, so that the controls always show what is applied. `lacking` names them.
function readState() {
  const state = readAddress(), lacking = [];
  if (!named.has(state.id) && tasks.has(state.id)) {
    const [first, second] = tasks.get(state.id);
    Object.assign(state, second ? { id: "", task: state.id, at: "failures" } : { id: first.id });
  }
  for (const [name, choices] of [...Object.entries(CHOICES), ["task", [...tasks]]]) {
    if (!state[name] || choices.some(([value]) => value === state[name])) continue;
    lacking.push(`${name} “${state[name]}”`);
    delete state[name];
  }
  if (state.id && !named.has(state.id)) lacking.unshift(`failure “${state.id}”`);
  return [state, lacking];
}

// Each failure that fits, with its rows that fit.
function select({ system, actor, task, kind, outcome, effect, search = "", leak }) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const repaired = { repaired: true, unrepaired: false }[outcome];
  const aboutRows = system || effect || leak || repaired !== undefined;
  const listed = outcome === "stuck" ? failures.filter((failure) => failure.stuck).sort((a, b) => a.stuck - b.stuck) : failures;
  return listed.flatMap((failure) => {
    if ((actor && failure.actor !== actor) || (task && failure.task !== task) || (kind && !failure.kinds.some((own) => kinds[own].id === kind))) return [];
    const own = `${failure.id} ${failure.task} ${failure.text} ${failure.reason}`.toLowerCase();
    const sought = words.filter((word) => !own.includes(word));
    const rows = failure.rows.filter((row) =>
      (!system || row.system === system) && (!effect || row.effect === effect) && (!leak || row.leak) &&
      (repaired === undefined || row.repaired === repaired) && sought.every((word) => row.hint?.toLowerCase().includes(word)));
    return rows.length || !(aboutRows || sought.length) ? [{ failure, rows }] : [];
  });
}

function entry({ failure, rows }, state) {
  const tried = failure.rows.filter((row) => !row.control && row.repaired !== null);
  const listed = ranked(rows).slice(0, ROWS_LISTED).map((row) => element("div", "row", `${row.system} `, badges(row), hintOf(row)));
  const more = rows.length > listed.length && `${rows.length - listed.length} more of its rows fit. `;
  const tally = tried.length > 1 && `Repaired by ${tried.filter((row) => row.repaired).length} of ${tried.length} systems.`;
  const opener = Object.assign(link(address({ ...state, id: failure.id, at: "" }), failure.id), { id: `open-${failure.number}` });
  return element("li", "failure", element("div", "", opener, element("p", "", failure.text),
    failure.reason && element("p", "reason", element("small", "", "The check: "), failure.reason)),
    element("div", "", ...listed, element("small", "", more, tally, !rows.length && "Not tried yet.")));
}

function showList(state) {
  for (const name of FILTERS) {
    if (name === "leak") byId(name).checked = Boolean(state.leak);
    else if (byId(name).value !== (state[name] ?? "")) byId(name).value = state[name] ?? "";
  }
  const found = select(state);
  const left = found.findIndex(({ failure }) => failure.id === last.id);
  const shown = Math.max(Number(state.shown) || PAGE, left + 1);
  const [fitting, all] = [found, failures].map((entries) => entries.reduce((sum, { rows }) => sum + rows.length, 0));
  byId("count").textContent = `${found.length} of ${failures.length} failures, ${fitting} of ${all} rows${state.task ? `, in task ${state.task}` : ""}`;
  byId("list").replaceChildren(...found.slice(0, shown).map((one) => entry(one, state)));
  byId("more").hidden = shown >= found.length;
  byId("clear").hidden = ![...FILTERS, "task"].some((name) => state[name]);
  for (const jump of document.querySelectorAll("[data-at]")) jump.href = address({ ...state, id: "", at: jump.dataset.at });
}

function goTo(target, block = "start") {
  target?.focus({ preventScroll: true });
  target?.scrollIntoView({ block });
}

async function show() {
  const [state, lacking] = readState(), failure = named.get(state.id), hash = location.hash;
  if (failure) {
    const content = await unpack(failure), found = select(state);
    if (hash !== location.hash) return;
    const place = found.findIndex((one) => one.failure === failure);
    const neighbours = place < 0 ? [] : [found[place - 1]?.failure, found[place + 1]?.failure];
    const chosen = choose(failure, content, state, found[place]?.rows ?? []);
    lacking.push(...chosen.lacking);
    byId("view").replaceChildren(...failureView(failure, content, state, chosen, neighbours));
    // An address that is copied from here names what is shown.
    const shown = { repair: failure.rows[chosen.place]?.system, seed: chosen.pair?.seed };
    if (!lacking.length && !state.repair) history.replaceState({ whole: true }, "", address({ ...state, ...shown }));
  } else showList(state);
  byId("view").hidden = !failure;
  byId("overview").hidden = Boolean(failure);
  byId("unknown").hidden = !lacking.length;
  byId("unknown").textContent = `This report has no ${lacking.join(", and no ")}${failure ? " for this failure" : ""}. `
    + (state.id && !failure ? "Episodes that passed are not in it." : "It shows what it has.");
  document.title = failure ? `${failure.id}: ${TITLE}` : TITLE;

  if (lacking.length) goTo(byId("unknown"), "end");
  else if (failure && state.repair && !history.state?.whole) goToRepair();
  else if (failure) goTo(byId("view").querySelector("h1"), "end");
  else if (named.has(last.id)) goTo(leftBy(named.get(last.id)), "center");
  else if (state.at) goTo(byId(state.at)?.querySelector("h2"));
  last = state;
}

// On a phone, the chosen repair is the last card, so its replays begin right under it.
function goToRepair() {
  const card = document.querySelector(".repair.chosen");
  card.querySelector('.seed[aria-current="true"]')?.focus({ preventScroll: true });
  card.scrollIntoView();
  document.querySelector(".replays h2").scrollIntoView({ block: "nearest" });
}

// The link to go back to: the one that was followed, or else the failure's own in the list.
function leftBy(failure) {
  const isOwn = followed?.isConnected && followed.hash.split("?")[0] === address({ id: failure.id });
  return isOwn ? followed : byId(`open-${failure.number}`);
}

function change(changes, replace) {
  const target = address({ ...readState()[0], id: "", at: "", ...changes });
  history[replace ? "replaceState" : "pushState"](null, "", target);
  show();
}

for (const [name, choices] of Object.entries(CHOICES)) {
  byId(name).append(...choices.map(([value, label]) => new Option(label, value)));
}
byId("filters").addEventListener("input", ({ target }) => {
  const value = target.id === "leak" ? target.checked && "1" : target.value;
  // Further letters of one search are no new places to go Back to.
  change({ [target.id]: value, shown: "" }, target.id === "search" && Boolean(last.search));
});
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("more").addEventListener("click", () => {
  const shown = byId("list").childElementCount;
  change({ shown: shown + MORE }, true);
  byId("list").children[shown].querySelector("a").focus();
});
byId("overview").addEventListener("click", ({ target }) => {
  followed = target.closest("a");
  if (followed?.hash === location.hash) show();
});
addEventListener("hashchange", show);
show();
if (!last.id && !last.at && byId("unknown").hidden && location.hash.startsWith("#?")) goTo(byId("failures").querySelector("h2"));
