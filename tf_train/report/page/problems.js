// The list of problems by checkpoints, its filters, and one problem in detail.
// What is shown follows from `view` alone, and the address holds a copy of it.
const part = (name) => document.getElementById(`problem-${name}`);
const TASKS = JSON.parse(part("data").textContent);
const DRAWINGS = JSON.parse(part("drawings").textContent);
const STORIES = new Map([...part("terms").querySelectorAll(".story")].map((term) => [
  term.dataset.story, { name: term.textContent, meaning: term.parentNode.nextElementSibling.textContent },
]));
const FAILURES = { no_answer: "no answer", cut_off: "cut off", timed_out: "the grader ran out of time" };
const ROWS_AT_ONCE = 200, ROWS_A_PAGE = 10, SMALLEST_MATH = 0.6, AXIS_ON_PAPER = 240;
const number = (count) => count.toLocaleString("en");
const fallen = ({ counts, total }) => (counts["right-then-wrong"] + counts.returned) / total;
const FIRST_TASK = TASKS.find((task) => task.is_first_loss) ?? TASKS.reduce((most, task) => (fallen(task) > fallen(most) ? task : most));

const view = { task: FIRST_TASK, show: "", search: "", problem: undefined, raw: false };
let listed = [], lastChange = "";

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function label(story, text = STORIES.get(story).name) {
  const node = element("span", "story", text);
  node.dataset.story = story;
  node.title = STORIES.get(story)?.meaning ?? "";
  return node;
}

// The list

const hasStory = (problem, story) => !story || problem.story === story || (story === "forgotten" && problem.forgotten);

function matching() {
  const words = view.search.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (problem) => (problem.searched ??= [
    problem.id, problem.question, problem.reference, problem.choices, ...problem.shown.flatMap((side) => [side.written_answer, side.response]),
  ].join(" ").toLowerCase());
  return view.task.problems.filter((problem) => hasStory(problem, view.show) && words.every((word) => textOf(problem).includes(word)));
}

// Instructions and examples that every question starts with say nothing in a list.
function sharedStart(problems) {
  const texts = problems.map((each) => each.question).filter(Boolean).sort(), [first = "", last = ""] = [texts[0], texts.at(-1)];
  const same = first.split("").findIndex((character, n) => character !== last[n]);
  return same > 30 ? first.slice(0, same).search(/\S*$/) : 0;
}

// Shapes, because backgrounds are not printed.
function strip(shares) {
  const svg = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), outlines = new Map([[8, `M0 0h${shares.length}v1H0z`]]);
  shares.forEach((share, n) => {
    const opacity = Math.max(9, share);
    if (share) outlines.set(opacity, `${outlines.get(opacity) ?? ""}M${n} 0h1v1h-1z`);
  });
  const node = svg("svg");
  node.setAttribute("viewBox", `0 0 ${shares.length} 1`);
  node.setAttribute("preserveAspectRatio", "none");
  for (const [opacity, outline] of outlines) {
    const path = node.appendChild(svg("path"));
    path.setAttribute("d", outline);
    path.setAttribute("opacity", opacity / 100);
  }
  const blends = view.task.columns.findIndex((column) => column.blend);
  if (blends > 0) node.appendChild(svg("polyline")).setAttribute("points", `${blends},0 ${blends},1`);
  return node;
}

function row(problem, place) {
  const start = (view.task.sharedStart ??= sharedStart(view.task.problems));
  const opening = (problem.question ?? "").slice(start, start + 200);
  const words = element("span", "words", element("strong", "", problem.id), " ", start ? opening : text(problem, "question", "span", opening));
  const node = element("div", "problem", strip(problem.solved), label(problem.forgotten && !view.show ? "forgotten" : view.show || problem.story), words);
  Object.assign(node, { id: `problem-row-${place}`, role: "option", ariaSelected: "false", ariaSetSize: listed.length, ariaPosInSet: place + 1 });
  node.onclick = () => {
    change("click", { problem });
    revealDetail();
  };
  node.firstChild.onpointermove = ({ clientX, currentTarget }) => {
    const box = currentTarget.getBoundingClientRect(), column = Math.floor(((clientX - box.left) / box.width) * problem.solved.length);
    node.title = column in problem.solved ? `${view.task.columns[column].name}: ${problem.solved[column]}% right` : "";
  };
  node.firstChild.onpointerleave = () => node.removeAttribute("title");
  return node;
}

function addRows(until) {
  const rows = part("rows"), from = rows.children.length;
  rows.append(...listed.slice(from, until).map((problem, n) => row(problem, from + n)));
  const count = rows.children.length;
  part("rest").textContent = count < listed.length ? `The first ${number(count)} of ${number(listed.length)} rows are printed.` : "";
}

function drawAxis() {
  const { columns } = view.task, axis = element("span", "axis"), share = (count) => `${(100 * count) / columns.length}%`;
  columns.forEach((column, n) => {
    axis.appendChild(element("span", "tick", column.tick)).style.left = share(n + 0.5);
    const isSame = (other) => other?.phase === column.phase && other.blend === column.blend;
    if (isSame(columns[n - 1])) return;
    const length = [...columns, undefined].slice(n).findIndex((other) => !isSame(other));
    const phase = axis.appendChild(element("span", "phase", column.phase));
    phase.title = column.blend ?? column.phase;
    Object.assign(phase.style, { left: share(n), width: `calc(${share(length)} - 3px)` });
  });
  part("axis").replaceChildren(axis, element("span", "", "label"), element("span", "words", "problem"));
  part("blends").hidden = !columns.some((column) => column.blend);
  thinTicks();
}

// Widths are estimated, because paper and a hidden section cannot be measured.
function thinTicks(width = part("axis").firstChild.offsetWidth || AXIS_ON_PAPER) {
  const ticks = [...part("axis").querySelectorAll(".tick")], last = ticks.length - 1;
  const widest = 7 * Math.max(...ticks.map((tick) => tick.textContent.length)) + 6, every = Math.ceil((widest * ticks.length) / width);
  ticks.forEach((tick, n) => (tick.hidden = n > 0 && n < last && (n % every > 0 || last - n < every)));
}

function drawControls() {
  const { task } = view, wanted = part("task-search")?.value.trim().toLowerCase() ?? "";
  const offered = TASKS.filter((each) => each === task || each.name.toLowerCase().includes(wanted));
  const named = (each) => `${each.name} (${number(each.counts["right-then-wrong"] + each.counts.returned)} of ${number(each.total)} fell)`;
  part("task").replaceChildren(...offered.map((each) => new Option(TASKS.length > 1 ? named(each) : each.name, each.name)));
  const option = (story) => new Option(`${STORIES.get(story).name} (${number(task.counts[story])})`, story);
  const tested = element("optgroup", "", option("forgotten"));
  tested.label = "Among those, named by the statistical test";
  const stories = [...STORIES.keys()].filter((story) => story !== "forgotten");
  part("show").replaceChildren(new Option(`all (${number(task.total)})`, ""), ...stories.map(option), tested);
  part("task").value = task.name;
  part("show").value = view.show;
  if (part("search").value !== view.search) part("search").value = view.search;
}

function countInWords() {
  const { task, show, search } = view, all = show ? task.counts[show] : task.total;
  const here = task.problems.filter((problem) => hasStory(problem, show)), bare = here.filter((problem) => problem.omitted).length;
  const problems = `${number(task.total)} problem${task.total === 1 ? "" : "s"}`;
  return [
    show ? `${number(all)} of ${problems} in ${task.name}: ${STORIES.get(show).name}.` : `${problems} in ${task.name}.`,
    show && STORIES.get(show).meaning,
    show === "forgotten" && task.one_sample && "With one sample a checkpoint, the test can name none.",
    here.length < all && `This page holds the ${number(here.length)} of them that changed most.`,
    search.trim() && `The search finds ${number(listed.length)} of them, in the texts on this page.`,
    search.trim() && bare && `It lacks the responses of ${number(bare)}.`,
  ].filter(Boolean).join(" ");
}

function drawList() {
  listed = matching();
  drawControls();
  part("count").textContent = countInWords();
  part("save").disabled = part("list").hidden = !listed.length;
  part("rows").replaceChildren();
  part("list").scrollTop = 0;
  drawAxis();
  addRows(ROWS_AT_ONCE);
}

// One problem

function text(holder, key, tag = "div", source = holder[key]) {
  const drawing = view.raw ? undefined : DRAWINGS[holder[`${key}_drawing`]];
  if (drawing === undefined) return element(tag, "text as-written", source);
  const node = element(tag, "text");
  node.innerHTML = drawing;
  return node;
}

const verdict = (side) => (side.correct ? (side.judge_correct ? "right, says the judge" : "right") : FAILURES[side.failure] ?? "wrong");

function response(side, problem) {
  const title = element("h4", "", `Step ${side.step} `, label(side.correct ? "right" : "wrong", verdict(side)));
  const about = element("div", "legend", side.of > 1 ? `Right at this step: ${side.right} of ${side.of} samples. One sample is shown. ` : "");
  if (side.written_answer) about.append("Answer: ", text(side, "written_answer", "span"));
  const absent = problem.omitted ? "Left out, to keep this page small." : "The results hold no text of this response.";
  const body = side.response ? text(side, "response") : element("p", "legend", side.response === "" ? "The response is empty." : absent);
  return element("div", side.correct ? "side right" : "side", title, about, body);
}

function detail(problem) {
  const labels = [problem.story, ...(problem.forgotten ? ["forgotten"] : [])].flatMap((story) => [" ", label(story)]);
  const box = element("div", "question", element("h3", "", `Problem ${problem.id}`, ...labels));
  if (problem.question) box.append(text(problem, "question"));
  if (problem.choices) box.append(element("ol", "choices", ...problem.choices.map((choice, n) => text(problem, `choice_${n}`, "li", choice))));
  if (problem.reference) box.append(element("div", "reference", element("strong", "", "Reference: "), text(problem, "reference", "span")));
  if (problem.not_drawn && !view.raw) {
    box.append(element("p", "legend", "Shown as written. To keep this page small, math and Markdown are drawn only for the problems that changed most."));
  }
  return [box, element("div", "sides", ...problem.shown.map((side) => response(side, problem)))];
}

// A matrix or a fraction cannot wrap, so it shrinks. What would become too small to read scrolls.
function fitMath() {
  const formulas = [...part("detail").querySelectorAll("math")];
  for (const formula of formulas) formula.removeAttribute("style");
  const shares = formulas.map((formula) => {
    const edges = [...formula.children].map((child) => child.getBoundingClientRect());
    const width = Math.max(...edges.map((box) => box.right)) - Math.min(...edges.map((box) => box.left));
    return formula.closest(".aligned > span, p, li, h5, blockquote, div").clientWidth / width;
  });
  formulas.forEach((formula, n) => {
    if (shares[n] < 1) formula.style.setProperty("--fit", Math.max(SMALLEST_MATH, 0.97 * shares[n]));
  });
}

const revealDetail = () => part("detail").scrollIntoView({ block: "nearest" });

function revealRow() {
  const list = part("list"), open = list.querySelector("[aria-selected=true]");
  if (!open) return;
  const top = open.offsetTop - part("axis").offsetHeight, bottom = open.offsetTop + open.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(top, Math.max(bottom, list.scrollTop));
}

function drawProblem() {
  if (!listed.includes(view.problem)) view.problem = listed.find((problem) => !problem.omitted) ?? listed[0];
  const place = listed.indexOf(view.problem);
  addRows(place + ROWS_A_PAGE);
  part("list").querySelector("[aria-selected=true]")?.setAttribute("aria-selected", "false");
  part("rows").children[place]?.setAttribute("aria-selected", "true");
  part("list").setAttribute("aria-activedescendant", part("rows").children[place]?.id ?? "");
  part("raw").checked = view.raw;
  part("detail").replaceChildren(...(view.problem ? detail(view.problem) : []));
  revealRow();
  fitMath();
}

// The address

function address() {
  const values = { task: view.task.name, show: view.show, search: view.search, problem: view.problem?.id, raw: view.raw && "1" };
  return `#problems?${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;
}

function readAddress(event) {
  const [, section, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  if (section !== "problems") return;
  lastChange = "";
  // A plain link to this section leads to where the reader left it.
  if (!query) return history.replaceState(history.state, "", address());
  const asked = Object.fromEntries(new URLSearchParams(query)), task = TASKS.find((each) => each.name === asked.task) ?? FIRST_TASK;
  const problem = task.problems.find((each) => each.id === asked.problem);
  Object.assign(view, { task, problem, show: STORIES.has(asked.show) ? asked.show : "", search: asked.search ?? "", raw: asked.raw === "1" });
  if (part("task-search")) part("task-search").value = "";
  drawList();
  drawProblem();
  if (asked.problem && event?.type !== "pageshow") revealDetail();
  if (asked.task && asked.task !== task.name) part("count").prepend(`This page has no task ${asked.task}. `);
  else if (asked.problem && asked.problem !== view.problem?.id) part("count").prepend(`Problem ${asked.problem} is not in this list. `);
}

// A run of typing or of arrow keys is one step for Back.
function writeAddress(kind) {
  const goesOn = kind === lastChange && ["search", "task-search", "keys"].includes(kind);
  if (address() === location.hash) return;
  history[goesOn ? "replaceState" : "pushState"](null, "", address());
  lastChange = kind;
}

function change(kind, values) {
  Object.assign(view, values);
  if (["task", "show", "search", "raw"].some((key) => key in values)) drawList();
  drawProblem();
  if (kind) writeAddress(kind);
}

// Saving

function csvCell(value) {
  const cell = String(value ?? ""), isFormula = typeof value === "string" && /^\s*[=+\-@]|^[\t\r]/.test(cell);
  return `"${isFormula ? "'" : ""}${cell.replaceAll('"', '""')}"`;
}

function save() {
  const sideHeaders = ["earlier", "later"].flatMap((side) => ["step", "grade", "answer", "response"].map((name) => `${side} ${name}`));
  const shares = view.task.columns.map((column) => `% right at ${column.name}`);
  const rows = listed.map((problem) => [
    view.task.name, problem.id, STORIES.get(problem.story).name, problem.forgotten, ...problem.solved, problem.question, problem.reference,
    ...[problem.shown[0], problem.shown[1] ?? problem.shown[0]].flatMap((side) => [side.step, verdict(side), side.written_answer, side.response]),
    Boolean(problem.omitted),
  ]);
  const table = [["task", "problem", "label", "forgotten", ...shares, "question", "reference", ...sideHeaders, "texts left out"], ...rows];
  // The byte order mark makes Excel read UTF-8.
  const file = new Blob(["\ufeff", ...table.map((cells) => `${cells.map(csvCell)}\r\n`)], { type: "text/csv" }), link = element("a");
  Object.assign(link, { href: URL.createObjectURL(file), download: `problems_${view.task.name.replace(/[^\w.-]+/g, "_").slice(0, 80)}.csv` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

// Events

part("task").onchange = ({ target }) => change("task", { task: TASKS.find((task) => task.name === target.value) });
part("task-search")?.addEventListener("input", ({ target }) => {
  const task = [view.task, ...TASKS].find((each) => each.name.toLowerCase().includes(target.value.trim().toLowerCase()));
  change("task-search", { task: task ?? view.task });
  if (!task) part("count").prepend("No task has that in its name. ");
});
part("show").onchange = ({ target }) => change("show", { show: target.value });
part("search").oninput = ({ target }) => change("search", { search: target.value });
part("raw").onchange = ({ target }) => change("raw", { raw: target.checked });
part("save").onclick = save;
part("list").onscroll = ({ target }) => {
  if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight) addRows(part("rows").children.length + ROWS_AT_ONCE);
};
part("list").onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1, PageDown: ROWS_A_PAGE, PageUp: -ROWS_A_PAGE, End: Infinity, Home: -Infinity }[event.key];
  if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const place = Math.max(0, Math.min(listed.length - 1, listed.indexOf(view.problem) + move));
  // Browsers limit how often the address may change, so a held key changes it when it is let go.
  change("", { problem: listed[place] });
  part("list").onkeyup = () => {
    part("list").onkeyup = null;
    writeAddress("keys");
  };
  // Firefox's scrollIntoView can leave a row of a scrolled list below the window.
  const { top, bottom } = part("rows").children[place].getBoundingClientRect();
  const covered = (parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop) || 0) + part("axis").offsetHeight;
  scrollBy(0, Math.min(top - covered, Math.max(0, bottom - innerHeight)));
};
for (const event of ["hashchange", "pageshow"]) addEventListener(event, readAddress);

// Nothing can be measured while the section is hidden, or before the font is there.
let measuredWidth = 0;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width === measuredWidth) return;
  measuredWidth = contentRect.width;
  requestAnimationFrame(() => [thinTicks, revealRow, fitMath].forEach((adjust) => adjust()));
}).observe(document.getElementById("problems"));
for (const font of document.fonts) font.load().then(fitMath);
addEventListener("beforeprint", () => thinTicks(AXIS_ON_PAPER));
addEventListener("afterprint", () => thinTicks());

change("", { task: FIRST_TASK });
readAddress();
