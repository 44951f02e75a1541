
// One failure: every system's repair side by side, and under them the chosen replays, step by step.
const parsed = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

async function unpack(failure) {
  await parsed;
  const bytes = Uint8Array.from(atob(byId(`chunk-${failure.number}`).textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function verdict(episode) {
  return element("span", episode.passed === null ? "warn" : episode.passed ? "good" : "bad", episode.verdict);
}

// Marks what lies between the words that both texts begin with and those that both end with.
function marked(text, other) {
  const [ours, theirs] = [text, other].map((whole) => whole.match(/[\p{L}\p{N}_]+|[<>=!]+|[^]/gu) ?? []);
  const most = Math.min(ours.length, theirs.length);
  let start = 0, end = 0;
  while (start < most && ours[start] === theirs[start]) start++;
  while (end < most - start && ours.at(-1 - end) === theirs.at(-1 - end)) end++;
  const middle = ours.slice(start, ours.length - end).join("");
  return [ours.slice(0, start).join(""), middle && element("mark", "", middle), ours.slice(ours.length - end).join("")];
}

function drawStep(parts, rival) {
  const rivals = rival?.filter(([kind]) => kind === "code").map(([, text]) => text);
  return parts.map(([kind, text]) => {
    if (kind === "code") return element("pre", "code", element("code", "", ...(rivals ? marked(text, rivals.shift() ?? "") : [text])));
    if (kind === "user") return element("p", "user", element("strong", "", "User: "), text);
    return kind === "words" ? element("p", "words", text) : element("pre", kind, text);
  });
}

function stepLines(steps, columns, from, to, parting) {
  const lines = [];
  for (let id = from; id < to; id++) {
    const own = columns.map(([, episode]) => steps[episode.steps?.[id - episode.first]]);
    const rivals = id === parting ? [null, own[2] ?? [], own[1] ?? []] : [];
    const cells = columns.map(([title], place) =>
      element("div", "cell", ...(own[place] ? [element("small", "side", title), ...drawStep(own[place], rivals[place])] : [])));
    const heading = element("h4", "", `Step ${id}`, id === parting && ": HINT and BASE part here");
    lines.push(element("div", id === parting ? "step parting" : "step", heading, element("div", "columns", ...cells)));
  }
  return lines;
}

function replays({ steps, original }, row, pair) {
  const columns = [["Original", original ?? { passed: false, verdict: "failed" }]];
  if (pair) columns.push(["HINT", pair.hint], ["BASE", pair.base]);
  const from = pair ? Math.min(row.step, pair.base.first ?? row.step) : 0;
  const to = Math.max(...columns.map(([, episode]) => (episode.steps ? episode.first + episode.steps.length : 0)));
  const heads = columns.map(([title, episode]) => element("div", "column", element("strong", "", `${title}: `), verdict(episode),
    episode.reason && element("p", "reason", element("small", "", "The check: "), episode.reason),
    ...(episode.notes ?? ["Its steps are not in this run."]).map((text) => element("p", "warn", text))));
  const before = stepLines(steps, columns.slice(0, 1), 0, Math.min(from, to));
  const parting = pair?.parts === null ? "HINT and BASE do the same at every step." : pair?.parts !== undefined && `They part at step ${pair.parts}.`;
  return element("section", "replays",
    element("h2", "", pair ? `${row.system}, seed ${pair.seed}` : "The episode"),
    pair && hintOf(row),
    pair && element("p", "quiet", "HINT is the replay with the hint, and BASE the one without, from the same random seed. ", parting),
    before.length > 0 && element("details", "", element("summary", "", `Before the replay: steps 0 to ${from - 1}`), ...before),
    element("div", "columns heads", ...heads),
    ...stepLines(steps, columns, from, to, pair?.parts));
}

function repairCard(state, row, { reason, raw, pairs }, isChosen, chosen) {
  const seeds = pairs.map((pair) => {
    const choice = link(address({ ...state, repair: row.system, seed: pair.seed }),
      `seed ${pair.seed}`, element("span", "", "HINT ", verdict(pair.hint)), element("span", "", "BASE ", verdict(pair.base)));
    choice.className = "seed";
    choice.setAttribute("aria-current", pair === chosen);
    return choice;
  });
  return element("article", isChosen ? "repair chosen" : "repair",
    element("h3", "", row.system, row.control && element("small", "", " (a control)")), badges(row), hintOf(row),
    reason && element("p", "warn", reason), raw && element("pre", "output", raw), ...seeds);
}

// The row and the seed to show. If the address names none, it is the oldest system's, so that a new one changes no link.
// `fitting` are the rows that the filters let through.
function choose(failure, content, { repair, seed }, fitting) {
  const age = (place) => seniority.indexOf(failure.rows[place].system);
  const places = [...failure.rows.keys()].sort((a, b) => failure.rows[a].control - failure.rows[b].control || age(a) - age(b));
  const replayed = places.filter((place) => content.rows[place].pairs.length);
  const asked = places.find((p) => failure.rows[p].system === repair);
  const place = asked ?? replayed.find((p) => fitting.includes(failure.rows[p])) ?? replayed[0];
  const pairs = content.rows[place]?.pairs ?? [];
  const pair = pairs.find((p) => p.seed === seed) ?? pairs.find((p) => p.hint.verdict !== p.base.verdict) ?? pairs[0];
  const lacking = [repair && asked === undefined && `repair by “${repair}”`, seed && pair?.seed !== seed && `replay with seed “${seed}”`];
  return { place, pair, lacking: lacking.filter(Boolean) };
}

// `neighbours` are the failures before and after it in the list.
function failureView(failure, content, state, { place, pair }, neighbours) {
  const { id, repair, seed, ...filters } = state;
  const places = ranked(failure.rows).map((row) => failure.rows.indexOf(row));
  const title = Object.assign(element("h1", "", failure.id), { tabIndex: -1 });
  const moves = ["Previous failure", "Next failure"].map((text, side) => neighbours[side] && link(address({ ...filters, id: neighbours[side].id }), text));
  return [
    element("nav", "", link(address(filters), "← The report"), ...moves),
    title,
    element("p", "instruction", content.text),
    element("p", "quiet", "Task ", link(address({ task: failure.task, at: "failures" }), failure.task), `, played by ${failure.actor}.`),
    ...failure.kinds.map((own) =>
      element("p", "quiet", "Kind: ", link(address({ kind: kinds[own].id, at: "failures" }), ...withCode(kinds[own].name)))),
    element("p", places.length ? "quiet" : "note", places.length
      ? "Repaired: a replay with the hint passed. Helped: U, the gain over no hint, is above 0. Choose a seed to read its replays."
      : "No system has tried this failure yet."),
    element("div", "repairs", ...places.map((p) => repairCard(state, failure.rows[p], content.rows[p], p === place, pair))),
    replays(content, failure.rows[place], pair),
  ];
}

function ranked(rows) {
  return [...rows].sort((a, b) => a.control - b.control || (b.u ?? -2) - (a.u ?? -2));
}
