"use strict";

const PALETTE = ["#2f74e0", "#e8812a", "#1fa377", "#cf4a8b", "#8a63d2", "#b59a12", "#22a7c4", "#d6493f"];
const CONFIG = {responsive: true, displayModeBar: false, showTips: false, doubleClick: false};
const DATA = JSON.parse(document.getElementById("data").textContent);

function save(name, url) {
  Object.assign(document.createElement("a"), {href: url, download: name.replace(/[^\p{L}\p{N}.]+/gu, "-")}).click();
}

function saveCsv(name, text) {
  // Excel reads UTF-8 only after a byte order mark.
  save(`${name}.csv`, URL.createObjectURL(new Blob(["\ufeff", text], {type: "text/csv"})));
}

// Users' text comes as `cell`, which is already safe from being read as a formula.
const csvCell = (cell) => (typeof cell === "string" ? `"${cell.replaceAll('"', '""')}"` : (cell ?? ""));

async function saveImage(name, {data, layout}) {
  // Away from the page, a chart needs its own title and legend.
  const title = {text: plain(name), x: 0.01, font: {size: 15, color: theme("text")}};
  const margin = {l: 56, r: 24, t: 48, b: 40};
  const figure = {data, layout: {...layout, title, margin, showlegend: true}};
  save(`${name}.png`, await Plotly.toImage(figure, {format: "png", width: 900, height: 500, scale: 2}));
}

// Draws `shown` in a figure, at the zoom that the figure has, and points its buttons at the result.
function plot(figure, shown) {
  const chart = figure.querySelector(".chart");
  const reset = figure.querySelector(".reset");
  const name = `${shown.title} – ${figure.querySelector("figcaption").textContent}`;
  const build = () => {
    const built = buildChart(chart, shown);
    for (const [axis, range] of Object.entries(figure.zoom ?? {})) Object.assign(built.layout[axis], {range, autorange: false});
    return built;
  };
  const built = build();
  figure.hidden = built.rows.length === 1;
  if (figure.hidden) return Plotly.purge(chart);
  reset.hidden = !figure.zoom;
  reset.onclick = () => {
    delete figure.zoom;
    plot(figure, shown);
  };
  figure.querySelector(".csv").onclick = () => saveCsv(name, built.rows.map((row) => `${row.map(csvCell)}\r\n`).join(""));
  figure.querySelector(".png").onclick = () => saveImage(name, build());
  Plotly.newPlot(chart, built.data, built.layout, CONFIG);
  chart.on("plotly_doubleclick", () => setTimeout(reset.onclick));
  chart.on("plotly_relayout", (change) => {
    for (const axis of ["xaxis", "yaxis"]) {
      if (Object.keys(change).some((key) => key.startsWith(`${axis}.range`))) {
        figure.zoom = {...figure.zoom, [axis]: [...chart.layout[axis].range]};
      }
    }
    reset.hidden = !figure.zoom;
  });
}

// The ticks are the only record of what is shown, because the browser restores them by itself after Back.
function draw(section, data) {
  const ticks = [...section.querySelectorAll("input")].map(({checked}) => checked);
  // The first settings own a colour each, and later ones borrow those that are not in use.
  const spare = PALETTE.filter((_, index) => !ticks[index]);
  ticks.forEach((shown, index) => {
    const colour = shown ? (PALETTE[index] ?? spare.pop() ?? PALETTE[index % PALETTE.length]) : theme("off");
    Object.assign(data.settings[index], {shown, colour});
  });
  for (const element of section.querySelectorAll("[data-setting]")) {
    const {colour, shown} = data.settings[element.dataset.setting];
    element.style.setProperty("--colour", colour);
    element.classList.toggle("off", !shown);
  }
  for (const figure of section.querySelectorAll(".plots figure")) plot(figure, data);
}

// An open run is an entry in the history, so that Back closes it.
function showRun(section, data) {
  const dialog = section.querySelector("dialog");
  const index = data.runs.findIndex(({name}) => name === history.state?.run);
  if (index < 0) return dialog.close();
  const run = data.runs[index];
  const row = section.querySelectorAll(".runs tbody tr")[index];
  const figures = [...section.querySelectorAll(".runs thead th")].map((heading, column) => (
    `${heading.textContent}: ${row.cells[column].textContent}`.replaceAll(" ", "\u00a0")
  ));
  dialog.querySelector("h2").textContent = run.name;
  dialog.querySelector(".summary").textContent = figures.slice(1).join(" · ");
  dialog.querySelector(".error").textContent = run.error;
  dialog.querySelector("dl").replaceChildren(...run.config.flatMap((pair) => pair.map((textContent, side) => (
    Object.assign(document.createElement(side ? "dd" : "dt"), {textContent})
  ))));
  dialog.showModal();
  dialog.scrollTop = 0;
  const {shown, colour} = data.settings[run.setting];
  const settings = [{...run, shown: true, colour: shown ? colour : theme("text")}];
  for (const figure of dialog.querySelectorAll("figure")) {
    delete figure.zoom;
    plot(figure, {title: run.name, settings});
  }
}

document.querySelectorAll("section").forEach((section, number) => {
  const data = {...DATA[number], title: section.dataset.title};
  const dialog = section.querySelector("dialog");
  const refresh = () => {
    draw(section, data);
    showRun(section, data);
  };
  addEventListener("pageshow", refresh);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
  section.addEventListener("change", () => draw(section, data));

  addEventListener("popstate", () => showRun(section, data));
  section.querySelectorAll(".runs tbody tr").forEach((row, index) => row.addEventListener("click", () => {
    history.pushState({run: data.runs[index].name}, "");
    showRun(section, data);
  }));
  dialog.addEventListener("close", () => data.runs.some(({name}) => name === history.state?.run) && history.back());

  for (const box of section.querySelectorAll("[data-table]")) {
    const {table} = box.dataset;
    const scroll = box.querySelector(".scroll");
    box.querySelector(".csv").onclick = () => saveCsv(`${data.title} ${table}`, data.tables[table]);
    box.querySelector(".unfold")?.addEventListener("click", ({target}) => target.remove());
    const sizes = new ResizeObserver(() => box.classList.toggle("fits", scroll.firstChild.offsetWidth <= scroll.clientWidth));
    for (const element of [scroll, scroll.firstChild]) sizes.observe(element);
  }
});

// Plotly would take a swipe for a zoom. Unseen by it, a swipe scrolls, and a tap still arrives as a mouse's hover.
addEventListener("touchstart", (event) => event.stopPropagation(), {capture: true});
