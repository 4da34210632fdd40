// The map of problems by checkpoints, its filters, and one problem in detail.
const TASKS = JSON.parse(document.getElementById("data").textContent);
const STORIES = {
  forgotten: "forgotten, by the test",
  lost: "solved, and then lost",
  returned: "lost, and then back",
  learned: "learned",
  mixed: "sometimes right",
  always: "always right",
  never: "never right",
};
const FAILURES = { no_answer: "no answer", cut_off: "cut off", timed_out: "the grader ran out of time" };
const ROWS_AT_ONCE = 300;
const [taskBox, storyBox, searchBox] = ["task", "story", "search"].map((id) => document.getElementById(id));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function tag(kind, text = kind) {
  const node = element("span", "tag", text);
  node.dataset.kind = kind;
  return node;
}

const isStory = (problem, story) => !story || (story === "forgotten" ? problem.forgotten : problem.story === story);
const storyTag = (problem) => tag(problem.forgotten ? "forgotten" : problem.story);
const bareMath = (text) => (/[\\^]/.test(text) && !/\$|\\[([]/.test(text) ? [formula(text, false)] : withMath(text));

function strip(shares) {
  const node = element("span", "strip"), width = 100 / shares.length;
  const colour = (share) => `color-mix(in srgb, #08519c ${share}%, #eef3f9)`;
  const stops = shares.map((share, n) => `${colour(share)} ${n * width}% ${(n + 1) * width}%`);
  node.style.background = `linear-gradient(to right, ${stops})`;
  node.title = shares.length <= 24 ? shares.map((share) => `${share}%`).join(" ") : "";
  return node;
}

function axis(task) {
  const node = element("span", "axis"), count = task.steps.length, every = Math.ceil(count / 8);
  task.steps.forEach((step, n) => {
    if (n % every === 0) node.appendChild(element("span", "", String(step))).style.left = `${(100 * (n + 0.5)) / count}%`;
    if (n === 0 || task.phases[n] !== task.phases[n - 1]) {
      const end = task.phases.findIndex((phase, later) => later > n && phase !== task.phases[n]);
      const label = node.appendChild(element("span", "phase", task.phases[n]));
      label.style.left = `${(100 * n) / count}%`;
      label.style.width = `calc(${(100 * ((end < 0 ? count : end) - n)) / count}% - 3px)`;
    }
  });
  return node;
}

function side(shown, problem) {
  const verdict = shown.correct ? (shown.judge_correct ? "right, says the judge" : "right") : FAILURES[shown.failure] || "wrong";
  const title = element("h4", "", `Step ${shown.step} `, tag(shown.correct ? "right" : "wrong", verdict));
  const about = element("p", "legend", shown.of > 1 ? `${shown.right} of ${shown.of} samples are right. ` : "");
  if (shown.written_answer) about.append("Answer: ", ...bareMath(shown.written_answer));
  const absent = problem.omitted ? "Left out of this page." : "The results hold no text of this response.";
  const text = shown.response === undefined ? element("p", "legend", absent) : element("div", "text", ...withMath(shown.response));
  return element("div", `side ${shown.correct ? "right" : ""}`, title, about, text);
}

function open(task, problem, button) {
  document.querySelector(".problem[aria-pressed=true]")?.setAttribute("aria-pressed", "false");
  button.setAttribute("aria-pressed", "true");
  const box = element("div", "question", element("h3", "", `${task.name}, problem ${problem.id} `, storyTag(problem)));
  if (problem.question) box.append(element("div", "text", ...withMath(problem.question)));
  if (problem.choices) {
    box.appendChild(element("ol", "", ...problem.choices.map((each) => element("li", "", ...withMath(each))))).type = "A";
  }
  if (problem.reference) box.append(element("p", "", element("strong", "", "Reference: "), ...bareMath(problem.reference)));
  const sides = element("div", "sides", ...problem.shown.map((shown) => side(shown, problem)));
  document.getElementById("detail").replaceChildren(box, sides);
}

function addRows(task, problems) {
  const map = document.getElementById("map");
  for (const problem of problems.slice(0, ROWS_AT_ONCE)) {
    const label = element("span", "", element("strong", "", problem.id), " ", (problem.question || "").substr(task.shared, 300).replaceAll("$", ""));
    const button = map.appendChild(element("button", "problem", strip(problem.solved), storyTag(problem), label));
    button.onclick = () => open(task, problem, button);
  }
  if (problems.length > ROWS_AT_ONCE) {
    const more = map.appendChild(element("button", "more", `Show more of the other ${problems.length - ROWS_AT_ONCE}`));
    more.onclick = () => {
      more.remove();
      addRows(task, problems.slice(ROWS_AT_ONCE));
    };
  }
}

function draw() {
  const task = TASKS[taskBox.value], words = searchBox.value.toLowerCase().split(/\s+/);
  const problems = task.problems.filter((problem) => {
    problem.words ??= [problem.id, problem.question, problem.reference, problem.choices, ...problem.shown.map((each) => each.written_answer)]
      .join(" ").toLowerCase();
    return isStory(problem, storyBox.value) && words.every((word) => problem.words.includes(word));
  });
  const absent = task.total > task.problems.length ? ` ${task.total - task.problems.length} more are not on this page.` : "";
  document.getElementById("count").textContent =
    `${problems.length} of ${task.problems.length} problems. Darker is more often right. Click a row to read its responses.${absent}`;
  document.getElementById("map-head").replaceChildren(axis(task), element("span", ""), element("span", "", "problem"));
  document.getElementById("map").replaceChildren();
  document.getElementById("detail").replaceChildren();
  addRows(task, problems);
  document.querySelectorAll(".problem")[Math.max(0, problems.findIndex((each) => !each.omitted))]?.click();
}

function chooseTask() {
  const task = TASKS[taskBox.value], { problems } = task;
  // Instructions and examples that every question starts with say nothing in a list.
  const texts = problems.map((each) => each.question).filter(Boolean).sort(), [first = "", last = ""] = [texts[0], texts.at(-1)];
  const same = first.split("").findIndex((character, n) => character !== last[n]);
  task.shared = same > 30 ? first.slice(0, same).search(/\S*$/) : 0;
  const counts = Object.entries(STORIES).map(([story, name]) => [story, name, problems.filter((each) => isStory(each, story)).length]);
  const options = counts.filter(([, , count]) => count).map(([story, name, count]) => new Option(`${name} (${count})`, story));
  storyBox.replaceChildren(new Option("all", ""), ...options);
  draw();
}

const fallen = TASKS.map(({ problems }) => problems.filter((each) => ["lost", "returned"].includes(each.story)).length / problems.length);
taskBox.append(...TASKS.map((task, n) => new Option(task.name, n)));
taskBox.value = fallen.indexOf(Math.max(...fallen));
taskBox.onchange = chooseTask;
storyBox.onchange = searchBox.oninput = draw;
chooseTask();
