// A bar chart of one line or zone. Time that was not watched is hatched, so that it is not read as quiet.

import { element, name } from "../page/dom.js";
import { fill, icon } from "./parts.js";
import { clockTime, dayName, duration, figure, shortDay } from "./wording.js";

const SLACK_S = 30; // the newest seconds of watching are not stored yet
const TICK_EVERY = { hour: 3, day: 5 };
const WORDS = { forward: "forward", backward: "backward", enter: "entered" };
const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

const elapsedSeconds = ({ start, end }) => Math.max(0, Math.min(end, Date.now()) - start) / 1000;
const totalOf = ({ counts }) => Object.values(counts).reduce((sum, count) => sum + count);

function missedSeconds(period) {
  const missed = elapsedSeconds(period) - period.watchedSeconds;
  return missed > SLACK_S || !period.watchedSeconds ? missed : 0;
}

// Gives a card, whose `plot` takes periods of {start, end, counts by direction, watchedSeconds}.
export function chart(place, by, onOpen) {
  const [title, legend] = [element("h3"), element("div", { className: "legend" })];
  const scale = element("div", { className: "scale", ariaHidden: true });
  const bars = element("div", { className: "bars", tabIndex: 0, role: "slider", ariaLabel: `${place}, by ${by}`, ariaValueMin: 0 });
  const readout = element("p", { className: "facts" });
  const plotArea = element("div", { className: "plot" }, scale, bars);
  const card = element("section", { className: "card chart" }, element("div", { className: "toolbar" }, title, legend), plotArea, readout);
  let [periods, chosen] = [[], null];

  function choose(at) {
    chosen = at === null ? null : Math.max(0, Math.min(at, periods.findLastIndex(elapsedSeconds)));
    [...bars.children].forEach((column, each) => column.classList.toggle("chosen", each === chosen));
    const text = chosen === null ? overview(periods, by) : describe(periods[chosen], by);
    fill(readout, text);
    Object.assign(bars, { ariaValueNow: chosen ?? 0, ariaValueMax: periods.length - 1, ariaValueText: text });
  }

  card.plot = (given) => {
    periods = given;
    const top = roundTop(Math.max(...periods.flatMap((period) => Object.values(period.counts))));
    fill(title, icon("enter" in periods[0].counts ? "zone" : "line"), name(place));
    fill(legend, ...keys(periods));
    fill(scale, ...[top, top / 2, 0].map((value) => element("span", {}, figure(value))));
    bars.replaceChildren(...periods.map((period, at) => column(period, top, at % TICK_EVERY[by] ? "" : tick(period, by))));
    choose(chosen);
  };

  const under = ({ clientX }) => Math.floor(((clientX - bars.getBoundingClientRect().left) / bars.clientWidth) * periods.length);
  bars.onpointerdown = bars.onpointermove = (event) => choose(under(event));
  bars.onpointerleave = (event) => event.pointerType === "mouse" && choose(null);
  bars.onblur = () => choose(null);
  bars.ondblclick = () => onOpen && onOpen(periods[chosen].start);
  bars.onkeydown = (event) => {
    if (event.key === "Enter" && chosen !== null) bars.ondblclick();
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    choose((chosen ?? periods.length) + STEPS[event.key]);
  };
  return card;
}

// A round number whose half is whole too.
function roundTop(highest) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  return [2, 3, 4, 6, 8, 10].map((times) => times * unit).find((top) => top >= highest && top % 2 === 0);
}

const tick = ({ start }, by) => (by === "day" ? shortDay(start) : start.toLocaleTimeString([], { hour: "numeric" }));

function column(period, top, tickText) {
  const bars = Object.entries(period.counts).map(([direction, count]) => {
    const bar = element("i", { className: count ? direction : "" });
    bar.style.height = `${(100 * count) / top}%`;
    return bar;
  });
  const gap = !missedSeconds(period) ? "" : period.watchedSeconds ? "partly-watched" : "unwatched";
  return element("div", { className: gap }, ...bars, element("span", {}, tickText));
}

function keys(periods) {
  const key = (className, ...words) => element("span", { className: "tally" }, element("i", { className }), ...words);
  const totals = Object.keys(periods[0].counts).map((direction) => {
    const total = periods.reduce((sum, period) => sum + period.counts[direction], 0);
    return key(direction, element("b", {}, figure(total)), ` ${WORDS[direction]}`);
  });
  return periods.some(missedSeconds) ? [...totals, key("unwatched", "not watched")] : totals;
}

const span = ({ start, end }, by) => (by === "day" ? dayName(start) : `${clockTime(start)} to ${clockTime(end)}`);

function describe(period, by) {
  if (!period.watchedSeconds && !totalOf(period)) return `${span(period, by)}: not watched.`;
  const counts = Object.entries(period.counts).map(([direction, count]) => `${figure(count)} ${WORDS[direction]}`);
  const missed = missedSeconds(period);
  return `${span(period, by)}: ${counts.join(", ")}.${missed ? ` Not watched for ${duration(missed)}.` : ""}`;
}

function overview(periods, by) {
  const busiest = periods.reduce((best, period) => (totalOf(period) > totalOf(best) ? period : best));
  return totalOf(busiest) ? `Busiest: ${describe(busiest, by)}` : "Nothing was counted while it was watched.";
}
