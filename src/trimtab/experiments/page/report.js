"use strict";

const PALETTE = ["#2f74e0", "#e8812a", "#1fa377", "#cf4a8b", "#8a63d2", "#b59a12", "#22a7c4", "#d6493f"];
const TIME_COLOURS = {Environment: "#4e79a7", Acting: "#a0cbe8", Learning: "#f1ce63", Validation: "#b6992d", Other: "#bab0ac"};
const CONFIG = {responsive: true, displayModeBar: false, showTips: false};

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and %{...} in labels, so names go in as entities.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function layout({xaxis, yaxis, ...rest}) {
  const axis = {gridcolor: theme("line"), zeroline: false, automargin: true, exponentformat: "SI", ticklabelstandoff: 4};
  return {
    margin: {l: 44, r: 12, t: 8, b: 26},
    font: {family: getComputedStyle(document.body).fontFamily, size: 11, color: theme("muted")},
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    xaxis: {...axis, ...xaxis},
    yaxis: {...axis, exponentformat: "e", ...yaxis},
    ...rest,
  };
}

function curveChart(chart, {settings}) {
  const returns = "returns" in chart.dataset;
  const traces = [];
  for (const setting of [...settings].reverse()) {
    const curve = setting.curves[chart.dataset.curve];
    if (!curve || !(setting.shown || returns)) continue;
    const x = curve.y.map((_, index) => curve.x0 + index * curve.dx);
    const line = {
      x, y: curve.y, mode: x.length > 1 ? "lines" : "markers",
      line: {color: setting.colour, width: !setting.shown ? 0.7 : returns ? 2 : 1.5},
      hovertemplate: `${plain(setting.name)}<br>%{y:.4~g} at %{x:.4~s}<extra></extra>`,
    };
    if (!setting.shown) {
      traces.unshift(line);
      continue;
    }
    if (curve.low) {
      const at = x.map((_, index) => index).filter((index) => curve.low[index] !== null);
      const back = [...at].reverse();
      traces.push({
        x: [...at, ...back].map((index) => x[index]),
        y: [...at.map((index) => curve.low[index]), ...back.map((index) => curve.high[index])],
        mode: "none", fill: "toself", fillcolor: `${setting.colour}2a`, hoverinfo: "skip",
      });
    }
    traces.push(line);
  }
  const randoms = new Set(settings.map((setting) => setting.random).filter((value) => value !== null));
  const shapes = [...(returns && randoms.size === 1 ? randoms : [])].map((y) => ({
    type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: {color: theme("muted"), width: 1, dash: "dot"},
    label: {text: "random policy", textposition: "end", yanchor: "bottom", font: {size: 10}},
  }));
  const xaxis = {rangemode: "tozero", ticksuffix: chart.dataset.curve.startsWith("seconds") ? " s" : ""};
  if (xaxis.ticksuffix) xaxis.exponentformat = "none";
  return [traces, layout({xaxis, yaxis: valueAxis(chart, traces.flatMap((trace) => trace.y)), shapes})];
}

function valueAxis(chart, values) {
  // It has no lower bound, but all that matters happens near 0 and 1.
  if (chart.dataset.curve.endsWith("/explained_variance")) return {range: [-1, 1.05]};
  // Plotly would centre a constant in a range of ±1, where a learning rate looks like 0.
  if (new Set(values).size === 1 && values[0] > 0) return {range: [0, 2 * values[0]]};
  return values.some((value) => Math.abs(value) >= 1000) ? {exponentformat: "SI"} : {};
}

function parameterChart(chart, {settings, parameters}) {
  const {scale, trials} = parameters[chart.dataset.parameter];
  const points = [...trials].reverse();
  const trace = {
    x: points.map(({x}) => (scale === "category" ? plain(x) : x)),
    y: points.map(({y}) => y),
    text: points.map(({setting}) => plain(settings[setting].name)),
    mode: "markers",
    marker: {
      size: 9,
      color: points.map(({setting}) => settings[setting].colour),
      symbol: points.map(({pruned}) => (pruned ? "x" : "circle")),
    },
    hovertemplate: "%{text}<br>%{y:.4~g} at %{x}<extra></extra>",
  };
  const ticks = scale === "log" ? {dtick: 1} : {};
  return [[trace], layout({xaxis: {type: scale, exponentformat: "e", categoryorder: "category ascending", ...ticks}})];
}

function timeChart(chart, {settings}) {
  const shown = settings.filter((setting) => setting.shown);
  const traces = Object.entries(TIME_COLOURS).map(([part, color]) => ({
    type: "bar", orientation: "h", name: part, marker: {color},
    y: shown.map((setting) => plain(setting.name)),
    x: shown.map((setting) => setting.time[part]),
    hovertemplate: `${part}: %{x:.3~r} s<extra></extra>`,
  }));
  const height = 70 + 30 * shown.length;
  chart.style.height = `${height}px`;
  const legend = {orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom"};
  const yaxis = {type: "category", autorange: "reversed"};
  return [traces, layout({height, barmode: "stack", bargap: 0.35, showlegend: true, legend, yaxis})];
}

function draw(section, data) {
  for (const element of section.querySelectorAll("[data-setting]")) {
    const setting = data.settings[element.dataset.setting];
    setting.colour = setting.shown ? PALETTE[element.dataset.setting % PALETTE.length] : theme("off");
    element.style.setProperty("--colour", setting.colour);
    element.classList.toggle("off", !setting.shown);
  }
  for (const chart of section.querySelectorAll(".chart")) {
    const build = "curve" in chart.dataset ? curveChart : "time" in chart.dataset ? timeChart : parameterChart;
    Plotly.react(chart, ...build(chart, data), CONFIG);
  }
}

JSON.parse(document.getElementById("data").textContent).forEach((data, number) => {
  const section = document.querySelectorAll("section")[number];
  section.querySelectorAll("input").forEach((box, index) => {
    box.checked = data.settings[index].shown = data.settings.length <= PALETTE.length || index < 5;
    box.addEventListener("change", () => {
      data.settings[index].shown = box.checked;
      draw(section, data);
    });
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw(section, data));
  draw(section, data);
});
