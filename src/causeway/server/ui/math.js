// A problem's solutions, their vote and the confidence.

import { events, Failure } from "./api.js";
import { showCode } from "./code.js";
import { $, bars, element, note, percent, plural } from "./dom.js";
import { markdown } from "./markdown.js";
import { adapter, sampling, settings } from "./settings.js";
import { showResults } from "./tasks.js";

const SOURCES = {
  calibrated: "measured for this model on problems with known answers",
  agreement: "the share of solutions that agree, which is not a measured chance",
  stated: "what the model says of itself, which is often wrong",
};
const place = $("#solved");

const formula = (answer) => markdown(/[\\^_{]/.test(answer) ? `\\(${answer}\\)` : answer.replace(/[^\w\s]/g, (c) => (c < "\x7f" ? `\\${c}` : c)));
const fact = (title, ...content) => [element("dt", {}, title), element("dd", {}, ...content)];

function confidence({ confidence, confidence_source: source, solutions }) {
  if (confidence !== null) return `${percent(confidence)}: ${SOURCES[source]}.`;
  return solutions.length > 1
    ? "Unknown. The solutions are copies, so their agreement shows nothing. Raise Temperature."
    : "Unknown. Raise Samples to see whether solutions agree.";
}

// What a reader would otherwise wonder about.
function remarks({ solutions, votes, calibration_unused: unused }, samples) {
  const winners = (votes?.[0]?.samples ?? [0]).map((index) => solutions[index]);
  const forced = winners.filter((one) => one.forced).length;
  return [
    solutions.length < samples && `It stopped after ${solutions.length} of ${samples} samples, as the vote was settled.`,
    forced > 0 && `${plural(forced, "solution")} gave this answer only when the model was made to write one, so trust it less.`,
    unused && `This model's calibration was not used, as ${unused}.`,
  ].filter(Boolean).map(note);
}

function verdict(reply, samples) {
  const { final_answer: answer, solutions, votes = [] } = reply;
  if (answer === null) return element("p", { id: "verdict" }, "No solution had an answer. Raise Most tokens, or reword the problem.");
  const leaders = votes.filter(({ count }) => count === votes[0].count).length;
  const tie = leaders > 1 && element("p", { className: "warning" }, `A tie among ${leaders} answers. This is the earliest.`);
  const rows = votes.map(({ answer, count }) => [formula(answer), count / solutions.length, `${count} of ${solutions.length}`]);
  const undecided = reply.comparison_timeouts > 0 && note(`${plural(reply.comparison_timeouts, "comparison")} of answers failed, and counted as unequal.`);
  return element(
    "dl",
    { id: "verdict" },
    ...fact("Answer", formula(answer), tie),
    ...fact("Confidence", confidence(reply), ...remarks(reply, samples)),
    ...(rows.length ? fact("Votes", bars(rows), undecided) : []),
  );
}

function solutionView({ answer, final_answer: final, forced, finish_reason: reason }, index) {
  const remarks = [final ?? "no answer", forced && "the answer was forced", reason === "length" && "cut off at Most tokens"];
  const view = element("details", {}, element("summary", {}, `Solution ${index + 1}: ${remarks.filter(Boolean).join("; ")}`));
  view.addEventListener("toggle", () => view.append(markdown(answer)), { once: true });
  return view;
}

function progress({ finished, started, forcing }) {
  const doing = forcing ? "Asking for an answer where a solution gave none" : "Solving";
  return [note(`${doing}: ${finished} of ${started} done.`), element("progress", { value: finished / started, ariaLabel: doing })];
}

showResults($("#math-form"), place, async (text, signal) => {
  const body = { inputs: text, force_answer: true, ...settings("samples"), ...sampling(), ...adapter() };
  showCode("solve", body, "final_answer");
  for await (const { reply, ...state } of events("solve", { ...body, return_solutions: true, progress: true }, signal)) {
    if (reply?.error) throw new Failure(reply.error);
    place.replaceChildren(...(reply ? [verdict(reply, body.samples), ...reply.solutions.map(solutionView)] : progress(state)));
  }
});
