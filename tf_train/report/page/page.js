// One section at a time, the list of tasks, and saving. The address is #SECTION?KEY=VALUE, so any view can be linked.
(() => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const sections = all("main > section"), links = all("nav a");
  const [search, sort] = ["task-search", "task-sort"].map((id) => document.getElementById(id));
  const taskRows = all("#table-tasks tbody tr");
  const ORDERS = {
    name: (a, b) => a.task.localeCompare(b.task),
    worst: (a, b) => a.change - b.change,
    best: (a, b) => b.change - a.change,
    fall: (a, b) => b.fall - a.fall,
    score: (a, b) => b.score - a.score,
  };
  let tasksQuery = "";

  function address() {
    const [, section, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
    return [sections.some((each) => each.id === section) ? section : "answer", new URLSearchParams(query)];
  }

  function show() {
    const [id] = address(), isNew = !document.getElementById(id).classList.contains("current");
    // A plain link to the tasks leads to where the reader left them.
    if (isNew && location.hash === "#tasks" && tasksQuery) history.replaceState(null, "", `#tasks?${tasksQuery}`);
    for (const section of sections) section.classList.toggle("current", section.id === id);
    for (const link of links) {
      const isCurrent = link.hash === `#${id}`;
      link.tabIndex = isCurrent ? 0 : -1;
      link.setAttribute("aria-current", isCurrent && "page");
      if (isCurrent && isNew) link.scrollIntoView({ block: "nearest", inline: "center" });
    }
    if (isNew) scrollTo(0, 0);
    if (id === "tasks") showTasks(address()[1]);
    if (id === "tasks" && isNew) revealTask();
    const asked = document.getElementById(`${id}-${address()[1].get("open")}`);
    if (asked) Object.assign(asked, { open: true }).scrollIntoView();
  }

  const revealTask = () => document.querySelector(".task-panel:not([hidden])")?.scrollIntoView({ block: "nearest" });

  function showTasks(keys) {
    tasksQuery = `${keys}`;
    const words = (keys.get("search") ?? "").toLowerCase().split(/\s+/);
    const order = Object.hasOwn(ORDERS, keys.get("sort")) ? keys.get("sort") : "";
    const isChosen = ({ dataset }) => dataset.task === keys.get("task") && dataset.measure === keys.get("measure");
    if (search) [search.value, sort.value] = [keys.get("search") ?? "", order];
    const compare = (a, b) => ORDERS[order]?.(a.dataset, b.dataset) || a.dataset.place - b.dataset.place;
    const sorted = taskRows.toSorted(compare), body = taskRows[0].parentNode;
    if (sorted.some((row, n) => row !== body.children[n])) body.append(...sorted);
    for (const row of taskRows) {
      row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
      row.classList.toggle("chosen", isChosen(row));
    }
    const shown = sorted.filter((row) => !row.hidden), names = visibleTaskLinks();
    for (const link of names) link.tabIndex = link === (names.find((each) => isChosen(each.closest("tr"))) ?? names[0]) ? 0 : -1;
    document.getElementById("task-count").textContent = search ? `${shown.length} of ${taskRows.length} rows.` : "";
    for (const panel of all(".task-panel")) panel.hidden = !isChosen(panel);
  }

  const visibleTaskLinks = () => all("#table-tasks tr:not([hidden]) a");

  function changeTasks(changes, replace) {
    const [, keys] = address();
    for (const [key, value] of Object.entries(changes)) value ? keys.set(key, value) : keys.delete(key);
    history[replace ? "replaceState" : "pushState"](null, "", `#tasks?${keys}`);
    showTasks(keys);
  }

  // A row of links is one tab stop, and the arrow keys move within it.
  function moveWithArrows(container, linksNow, back, forward, open) {
    container.addEventListener("keydown", (event) => {
      const own = linksNow(), place = own.indexOf(document.activeElement);
      const next = own[{ [back]: place - 1, [forward]: place + 1, Home: 0, End: own.length - 1 }[event.key]];
      if (place < 0 || !next || event.altKey || event.metaKey) return;
      event.preventDefault();
      next.focus();
      open(next);
    });
  }

  function save(name, blob) {
    const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(blob) });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }

  // A spreadsheet would run a cell that starts like a formula.
  function csvCell(value) {
    const text = String(value ?? ""), isFormula = /^\s*[=+\-@]/.test(text) && !/^[+-]?[\d.]+(e-?\d+)?%?$/.test(text);
    return `"${(isFormula ? `'${text}` : text).replaceAll('"', '""')}"`;
  }

  // A number loses its unit and its commas, and an interval becomes two columns.
  function shownCells(rows) {
    const plain = (text) => (text === "-" ? "" : text.replace(/^([+-]?[\d,.]+)( points)?$/, (_, own) => own.replaceAll(",", "")));
    const [header, ...body] = rows.map((row) => [...row.cells].map((cell) => cell.textContent.trim()));
    const isNumber = [...rows[0].cells].map((cell) => cell.matches(".number"));
    const isInterval = header.map((_, n) => isNumber[n] && body.some((row) => /^\S+ to \S+$/.test(row[n])));
    const ends = (text) => [0, 1].map((end) => plain(text.split(" to ")[end] ?? ""));
    return [
      header.flatMap((name, n) => (isInterval[n] ? [`${name}, low`, `${name}, high`] : name)),
      ...body.map((row) => row.flatMap((text, n) => (isInterval[n] ? ends(text) : isNumber[n] ? plain(text) : text))),
    ];
  }

  function saveTable(key) {
    const rows = all("tr:not([hidden])", document.getElementById(`table-${key}`));
    const table = rows[0].dataset.saved ? rows.map((row) => JSON.parse(row.dataset.saved)) : shownCells(rows);
    save(`${key}.csv`, new Blob(["\ufeff", ...table.map((cells) => `${cells.map(csvCell)}\r\n`)], { type: "text/csv" }));
  }

  async function saveFigure(name, format) {
    const source = document.getElementById(`image-${name}`), url = source.getAttribute("href");
    if (format === "svg") {
      const bytes = Uint8Array.from(atob(url.split(",")[1]), (character) => character.charCodeAt(0));
      return save(`${name}.svg`, new Blob([bytes], { type: "image/svg+xml" }));
    }
    const image = Object.assign(new Image(), { src: url }), canvas = document.createElement("canvas");
    await image.decode();
    [canvas.width, canvas.height] = ["width", "height"].map((side) => (source.getAttribute(side) * 300) / 72);
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    canvas.toBlob((blob) => save(`${name}.png`, blob));
  }

  document.addEventListener("click", (event) => {
    const { saveTable: table, saveFigure: figure, format } = event.target.dataset ?? {};
    if (table) saveTable(table);
    if (figure) saveFigure(figure, format);
    if (event.target.matches("#table-tasks a") && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      const { task, measure } = event.target.closest("tr").dataset;
      changeTasks({ task, measure }, !event.isTrusted);
      if (event.isTrusted) revealTask();
    }
  });
  search?.addEventListener("input", () => changeTasks({ search: search.value }, true));
  sort?.addEventListener("change", () => changeTasks({ sort: sort.value }));
  // Following the link would take the focus away from the row.
  moveWithArrows(document.querySelector("nav"), () => links, "ArrowLeft", "ArrowRight", (link) => {
    history.pushState(null, "", link.hash);
    dispatchEvent(new HashChangeEvent("hashchange"));
  });
  moveWithArrows(document.getElementById("table-tasks"), visibleTaskLinks, "ArrowUp", "ArrowDown", (link) => link.click());

  // Paper has no clicks, so what is folded is opened for it.
  let folded = [];
  addEventListener("beforeprint", () => (folded = all("details:not([open], .more-figures)")).forEach((each) => (each.open = true)));
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)));
  addEventListener("hashchange", show);
  document.documentElement.classList.add("in-tabs");
  show();
})();
