"use strict";

// Each kind of chart is a function from what is shown to Plotly's traces and layout, and the same numbers as rows.

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and %{...} in labels, so names go in as entities.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function layout({xaxis, yaxis, ...rest}) {
  const axis = {gridcolor: theme("line"), zeroline: false, automargin: true, ticklabelstandoff: 4};
  return {
    margin: {l: 44, r: 12, t: 8, b: 26},
    font: {family: getComputedStyle(document.body).fontFamily, size: 11, color: theme("muted")},
    paper_bgcolor: theme("card"),
    plot_bgcolor: theme("card"),
    showlegend: false,
    xaxis: {...axis, ...xaxis},
    yaxis: {...axis, exponentformat: "e", ...yaxis},
    ...rest,
  };
}

// No SI prefixes on a time: 0.845 s would read "845m".
const X_AXES = {
  steps: {hover: "%{x:,.0f} steps", axis: {exponentformat: "SI"}},
  seconds: {hover: "%{x:,.4~r} s", axis: {exponentformat: "none", ticksuffix: " s"}},
};

function curveChart(chart, {settings}) {
  const returns = "returns" in chart.dataset;
  const unit = chart.dataset.curve.split(":")[0];
  const shown = settings.filter((setting) => setting.shown && setting.curves[chart.dataset.curve]);
  const bands = [], lines = [], rows = [["name", unit, "value", "low", "high"]];
  for (const [rank, {name, cell, colour, curves}] of shown.entries()) {
    const {x0, dx, y, low, high} = curves[chart.dataset.curve];
    const x = y.map((_, index) => Number((x0 + index * dx).toPrecision(12)));
    rows.push(...x.map((at, index) => [cell, at, y[index], low?.[index], high?.[index]]));
    lines.unshift({
      x, y, name: plain(name), legendrank: rank, mode: x.length > 1 ? "lines" : "markers",
      line: {color: colour, width: returns ? 2 : 1.5},
      hovertemplate: `${plain(name)}<br>%{y:,.5~g} at ${X_AXES[unit].hover}<extra></extra>`,
    });
    if (!low) continue;
    const at = x.map((_, index) => index).filter((index) => low[index] !== null);
    const back = [...at].reverse();
    bands.unshift({
      x: [...at, ...back].map((index) => x[index]),
      y: [...at.map((index) => low[index]), ...back.map((index) => high[index])],
      mode: "none", fill: "toself", fillcolor: `${colour}2a`, hoverinfo: "skip", showlegend: false,
    });
  }
  const randoms = new Set(shown.map((setting) => setting.random).filter((value) => value !== null));
  const shapes = [...(returns && randoms.size === 1 ? randoms : [])].map((y) => ({
    type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: {color: theme("muted"), width: 1, dash: "dot"},
    label: {text: "random policy", textposition: "end", yanchor: "bottom", font: {size: 10}},
  }));
  const data = [...bands, ...lines];
  const yaxis = valueAxis(chart, data.flatMap((trace) => trace.y));
  return {data, rows, layout: layout({xaxis: {rangemode: "tozero", ...X_AXES[unit].axis}, yaxis, shapes})};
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
  const marks = (points, legend) => ({
    x: points.map(({x}) => (scale === "category" ? plain(x) : x)),
    y: points.map(({y}) => y),
    text: points.map(({setting}) => plain(settings[setting].name)),
    mode: "markers",
    marker: {
      size: 9,
      color: points.map(({setting}) => settings[setting].colour),
      symbol: points.map(({pruned}) => (pruned ? "x" : "circle")),
    },
    hovertemplate: "%{text}<br>%{y:,.5~g} at %{x}<extra></extra>",
    ...legend,
  });
  const ticked = trials.filter(({setting}) => settings[setting].shown);
  const data = [
    marks(trials.filter(({setting}) => !settings[setting].shown), {name: "others"}),
    ...ticked.map((trial, legendrank) => marks([trial], {name: plain(settings[trial.setting].name), legendrank})).reverse(),
  ];
  const rows = trials.map(({setting, cell, y, pruned}) => [settings[setting].cell, cell, y, pruned]);
  const xaxis = {type: scale, exponentformat: "e", categoryorder: "category ascending", ...(scale === "log" && {dtick: 1})};
  return {data, rows: [["name", "value", "score", "pruned"], ...rows], layout: layout({xaxis})};
}

function timeChart(chart, {settings}) {
  const shown = settings.filter((setting) => setting.shown && Object.values(setting.time).some(Boolean));
  const parts = Object.keys(settings[0].time);
  const data = parts.map((part) => ({
    type: "bar", orientation: "h", name: part, marker: {color: theme(part)},
    y: shown.map((_, row) => row), width: 0.4,
    x: shown.map((setting) => setting.time[part]),
    hovertemplate: `${part}: ${X_AXES.seconds.hover}<extra></extra>`,
  }));
  const rows = [["name", ...parts], ...shown.map(({cell, time}) => [cell, ...parts.map((part) => time[part])])];
  chart.style.height = `${34 + 44 * shown.length}px`;
  // Above its bar, a long name takes no width from it.
  const annotations = shown.map(({name}, row) => ({
    text: plain(name), xref: "paper", x: 0, xanchor: "left", y: row - 0.2, yanchor: "bottom", showarrow: false,
  }));
  const axes = {xaxis: X_AXES.seconds.axis, yaxis: {visible: false, fixedrange: true, range: [shown.length - 0.7, -0.7]}};
  const margin = {l: 12, r: 12, t: 8, b: 26};
  return {data, rows, layout: layout({barmode: "stack", legend: {traceorder: "normal"}, annotations, margin, ...axes})};
}

function buildChart(chart, shown) {
  return ("curve" in chart.dataset ? curveChart : "time" in chart.dataset ? timeChart : parameterChart)(chart, shown);
}
